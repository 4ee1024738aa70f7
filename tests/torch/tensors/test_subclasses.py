"""Subclasses that zckpt knows nothing of, but for their `__tensor_flatten__`. torchao's are in tests/integrations."""

import dataclasses
import enum
import threading

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.utils._pytree import tree_map_only

import zckpt
from tests.support.ranks import on_ranks


class Rounding(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass
class Settings:
    rounding: Rounding = Rounding.UP
    device: torch.device | None = None


class Scaled(torch.Tensor):
    """Stands for `codes * scale`, with one scale for all of it."""

    def __new__(cls, codes, scale, settings=None):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, settings=None):
        self.codes, self.scale, self.settings = codes, scale, settings

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.settings

    @classmethod
    def __tensor_unflatten__(cls, inner, settings, size, stride):
        return cls(inner["codes"], inner["scale"], settings)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first = args[0]
        if func is torch.ops.aten.copy_.default:
            first.codes.copy_(args[1].codes)
            first.scale.copy_(args[1].scale)
            return first
        if func in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            return cls(func(first.codes, *args[1:]), first.scale.detach(), first.settings)
        return func(*tree_map_only(Scaled, lambda one: one.codes * one.scale, args), **(kwargs or {}))


class Other(Scaled):
    pass


def scaled(start, shape=(2, 3), settings=None, cls=Scaled, scale_dtype=torch.float32):
    codes = torch.arange(start, start + shape[0] * shape[1], dtype=torch.int8).reshape(shape)
    return cls(codes, torch.tensor(start / 2, dtype=scale_dtype), settings)


def meaning(tensor):
    return (tensor + 0).tolist()


def model(**weights):
    return nn.ParameterDict({name: nn.Parameter(one, requires_grad=False) for name, one in weights.items()})


def test_a_subclass_is_filled_in_place_and_its_inner_tensors_can_be_read(tmp_path):
    zckpt.async_save(tmp_path / "c", {"model": model(w=scaled(4, settings=Settings()))}).result()
    loaded = model(w=scaled(1, settings=Settings(device=torch.device("meta"))))
    weight = loaded["w"]
    zckpt.load(tmp_path / "c", {"model": loaded})
    assert loaded["w"] is weight
    assert meaning(weight) == [[8, 10, 12], [14, 16, 18]]
    assert list(zckpt.open(tmp_path / "c")) == ["model/w/codes", "model/w/scale"]


def test_subclasses_nest_and_keep_their_ties(tmp_path):
    def state(start, rounding=Rounding.UP):
        nested = Scaled(scaled(start, settings=rounding), torch.tensor(float(start)))
        return {"a": nested, "b": nested}

    zckpt.save(tmp_path / "c", state(2))
    zckpt.load(tmp_path / "c", loaded := state(1))
    assert meaning(loaded["b"]) == [[4, 6, 8], [10, 12, 14]]
    checkpoint = zckpt.open(tmp_path / "c")
    assert checkpoint["a/codes.codes"].path == checkpoint["b/codes.codes"].path
    with pytest.raises(zckpt.StateMismatchError, match=r"Rounding\.DOWN"):
        zckpt.load(tmp_path / "c", state(1, Rounding.DOWN))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: scaled(1, settings=Settings(Rounding.DOWN)), r"Rounding\.DOWN.* in the state, .*Rounding\.UP"),
        (lambda: scaled(1, settings=Settings(), cls=Other), "subclass Other, the checkpoint a .* subclass Scaled"),
        (lambda: scaled(1, (3, 2), Settings()), r"the shape \[3, 2\] in the state"),
        (lambda: scaled(1, settings=Settings(), scale_dtype=torch.float16), r"'w/scale' is float16\[\] in the state"),
        (lambda: torch.ones(2, 3), "a plain tensor, the checkpoint a tensor of the subclass Scaled; quantize it"),
    ],
)
def test_a_tensor_of_another_meaning_is_refused_and_no_part_of_it_changes(target, message, tmp_path):
    zckpt.save(tmp_path / "c", {"w": scaled(4, settings=Settings())})
    state = {"w": target()}
    with pytest.raises(zckpt.StateMismatchError, match=message):
        zckpt.load(tmp_path / "c", state)
    assert list(zckpt.load(tmp_path / "c", state, strict=False, cast=True, pad=True).mismatched) == ["w"]
    assert meaning(state["w"]) == meaning(target())


def test_a_plain_tensor_does_not_load_into_a_subclass(tmp_path):
    zckpt.save(tmp_path / "c", {"model": model(w=torch.ones(2, 3))})
    with pytest.raises(zckpt.StateMismatchError, match=r"model/w: .*load it while it is still plain"):
        zckpt.load(tmp_path / "c", {"model": model(w=scaled(1))})


def test_patterns_take_a_subclass_as_one_entry(tmp_path):
    zckpt.save(tmp_path / "c", {"model": model(old=scaled(4), kept=scaled(6))})
    loaded = model(new=scaled(1), kept=scaled(1))
    zckpt.load(
        tmp_path / "c",
        {"model": loaded},
        rename=lambda name: "model/new" if name == "model/old" else name,
        exclude=["model/kept", "*scale"],
    )
    assert (meaning(loaded["new"]), meaning(loaded["kept"])) == (meaning(scaled(4)), meaning(scaled(1)))


def test_without_a_target_a_placeholder_gets_a_dict_and_an_object_is_refused(tmp_path):
    class Lazy:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise AssertionError("It would get a dict in place of a tensor.")

    zckpt.save(tmp_path / "c", {"x": {"w": scaled(4)}})
    with pytest.warns(RuntimeWarning, match="dict of the inner tensors"):
        zckpt.load(tmp_path / "c", state := {"x": None})
    assert state["x"]["w"]["scale"] == 2
    with pytest.raises(zckpt.StateMismatchError, match=r"x/w: .*none there to fill"):
        zckpt.load(tmp_path / "c", {"x": Lazy()})


def test_a_load_hook_gets_copies_and_its_failure_is_undone(tmp_path):
    def swap(module, entries, *_):
        entries["a"], entries["b"] = entries["b"], entries["a"]

    def fail(*_):
        raise ValueError("no")

    zckpt.save(tmp_path / "c", {"model": model(a=scaled(4), b=scaled(6))})
    loaded = model(a=scaled(1), b=scaled(1))
    loaded.register_load_state_dict_pre_hook(swap)
    with loaded.register_load_state_dict_post_hook(fail), pytest.raises(zckpt.StateMismatchError):
        zckpt.load(tmp_path / "c", {"model": loaded})
    assert meaning(loaded["a"]) == meaning(scaled(1))
    zckpt.load(tmp_path / "c", {"model": loaded})
    assert (meaning(loaded["a"]), meaning(loaded["b"])) == (meaning(scaled(6)), meaning(scaled(4)))


def test_an_unknown_optimizer_loads_only_into_moments_that_it_has(tmp_path):
    def state(start):
        layer = nn.Linear(3, 2, bias=False)
        optim = torch.optim.Optimizer(layer.parameters(), {})
        if start:
            optim.state[layer.weight] = {"step": start, "moment": scaled(start)}
        return {"model": layer, "optim": optim}

    zckpt.save(tmp_path / "c", state(4))
    zckpt.load(tmp_path / "c", loaded := state(1))
    (own,) = loaded["optim"].state.values()
    assert (own["step"], meaning(own["moment"])) == (4, meaning(scaled(4)))
    report = zckpt.load(tmp_path / "c", fresh := state(0), strict=False)
    assert list(report.mismatched) == ["optim/state/weight/moment"]
    assert not fresh["optim"].state


def test_what_could_not_be_restored_is_refused_by_the_save(tmp_path):
    class Computed(Scaled):
        half_scale = property(lambda self: self.scale / 2)

        def __tensor_flatten__(self):
            return ["codes", "half_scale"], None

    with pytest.raises(zckpt.CheckpointError, match=r"'w'.*holds a lock"):
        zckpt.save(tmp_path / "c", {"w": scaled(1, settings=threading.Lock())})
    with pytest.raises(zckpt.CheckpointError, match=r"'w'.*Computed\.half_scale"):
        zckpt.save(tmp_path / "c", {"w": scaled(1, cls=Computed)})


def test_a_registered_subclass_still_goes_through_its_functions(tmp_path):
    class Known(Scaled):
        pass

    zckpt.register_type(
        Known, "tests.KnownScaled", encode=lambda one: [one.codes, one.scale], decode=lambda parts: Known(*parts)
    )
    zckpt.save(tmp_path / "c", {"model": model(w=scaled(4, cls=Known))})
    assert list(zckpt.open(tmp_path / "c")) == ["model/w/0", "model/w/1"]
    zckpt.load(tmp_path / "c", {"model": (loaded := model(w=scaled(1, cls=Known)))})
    assert meaning(loaded["w"]) == meaning(scaled(4))


def test_inside_a_dtensor_it_loads_on_the_same_layout_only(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))

        def state(start, shape, placement):
            return {"w": DTensor.from_local(scaled(start, shape), mesh, [placement], shape=(3, 4), stride=(4, 1))}

        zckpt.save(tmp_path / "c", state(4 + rank, (2 - rank, 4), Shard(0)))
        zckpt.load(tmp_path / "c", loaded := state(1, (2 - rank, 4), Shard(0)))
        assert meaning(loaded["w"].to_local()) == meaning(scaled(4 + rank, (2 - rank, 4)))
        for other in (state(1, (3, 2), Shard(1)), state(1, (3, 4), Replicate())):
            with pytest.raises(zckpt.StateMismatchError, match="w: each of its shards '0-2,0-4', '2-3,0-4' was"):
                zckpt.load(tmp_path / "c", other)
        zckpt.save(tmp_path / "whole", {"w": scaled(4, (3, 4))})
        zckpt.load(tmp_path / "whole", loaded := state(1, (3, 4), Replicate()))
        assert meaning(loaded["w"].to_local()) == meaning(scaled(4, (3, 4)))
        with pytest.raises(zckpt.StateMismatchError, match="w: its inner tensors cannot be cut"):
            zckpt.load(tmp_path / "whole", state(1, (3, 2), Shard(1)))

    on_ranks(2, job)


class Fused(nn.Parameter):
    """The rows `first` to `first + len // 2` of each half of a matrix with 8 rows, as in a fused projection."""


def locate_fused(weight):
    return zckpt.Shard(weight.chunk(2), shape=(8, 3), offset=[(weight.first, 0), (4 + weight.first, 0)])


def test_the_moments_of_a_registered_parameter_are_sharded_as_it_is(tmp_path):
    zckpt.register_shard(Fused, locate_fused)

    def state(first, count):
        rows = torch.arange(24.0).reshape(2, 4, 3)[:, first : first + count]
        layer = nn.ParameterDict({"w": Fused(rows.reshape(-1, 3))})
        layer["w"].first = first
        return {"model": layer, "optim": torch.optim.Adam(layer.parameters())}

    def step(state):
        state["optim"].zero_grad()
        state["model"]["w"].sin().sum().backward()
        state["optim"].step()
        return state

    zckpt.save(tmp_path / "c", step(state(0, 4)))
    zckpt.load(tmp_path / "c", part := state(1, 2))
    unbroken = step(step(state(0, 4)))["model"]["w"]
    assert torch.equal(step(part)["model"]["w"], unbroken[[1, 2, 5, 6]])


def test_a_registered_subclass_of_a_tensor_may_be_located_in_itself(tmp_path):
    class Lower(torch.Tensor):
        pass

    zckpt.register_shard(Lower, lambda rows: zckpt.Shard(rows, shape=(4,), offset=(2,)))
    zckpt.save(tmp_path / "c", {"w": torch.arange(4.0)})
    zckpt.load(tmp_path / "c", state := {"w": torch.zeros(2).as_subclass(Lower)})
    assert state["w"].tolist() == [2, 3]
