import dataclasses

import numpy as np
import pytest

import zckpt


@dataclasses.dataclass
class Bucket:
    data: np.ndarray
    start: int = 0


class Child(Bucket):
    pass


class Keeper:
    def __init__(self, bucket):
        self.bucket = bucket

    def state_dict(self):
        return {"w": self.bucket}

    def load_state_dict(self, state):
        assert state["w"] is self.bucket


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr("zckpt.engine.state.wrappers._LOCATORS", {})
    zckpt.register_shard(Bucket, lambda bucket: zckpt.FlatShard(bucket.data, shape=(2, 3), start=bucket.start))


@pytest.fixture
def saved(tmp_path):
    zckpt.save(tmp_path / "c", {"x": {"w": Bucket(np.arange(6))}})
    return tmp_path / "c"


def test_it_is_saved_as_an_ordinary_tensor(saved):
    assert zckpt.open(saved)["x/w"][...].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_it_is_filled_in_place_and_stays_in_the_state(saved):
    bucket = Child(np.zeros(3, int), start=2)
    zckpt.load(saved, state := {"x": {"w": bucket}})
    assert state["x"]["w"] is bucket
    assert bucket.data.tolist() == [2, 3, 4]


def test_an_object_may_hand_it_out(saved):
    keeper = Keeper(Bucket(np.zeros(2, int), start=4))
    zckpt.load(saved, {"x": keeper})
    assert keeper.bucket.data.tolist() == [4, 5]


@pytest.mark.parametrize(
    ("locate", "message"),
    [
        (lambda bucket: zckpt.FlatShard(bucket.data.copy(), shape=(2, 3), start=0), "locates in a copy"),
        (lambda bucket: bucket.data, "returned a ndarray"),
        (lambda bucket: bucket.nothing, "raised AttributeError"),
    ],
)
def test_a_wrong_function_is_named(locate, message, saved):
    zckpt.register_shard(Child, locate)
    with pytest.raises(zckpt.CheckpointError, match=f"'x/w'.*{message}"):
        zckpt.load(saved, {"x": {"w": Child(np.zeros(6, int))}})


@pytest.mark.parametrize("arguments", [(Bucket(None), print), (Bucket, None), (dict, print), (zckpt.Shard, print)])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(zckpt.CheckpointError):
        zckpt.register_shard(*arguments)


def test_the_errors_for_an_unknown_object_name_the_hook(saved, tmp_path):
    class Unknown:
        pass

    with pytest.raises(zckpt.CheckpointError, match=r"zckpt\.register_shard"):
        zckpt.save(tmp_path / "other", {"w": Unknown()})
    with pytest.raises(zckpt.StateMismatchError, match=r"zckpt\.register_shard"):
        zckpt.load(saved, {"x": {"w": Unknown()}})
