import pickle
import re
from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.optim import lr_scheduler as schedulers  # noqa: E402

import zckpt  # noqa: E402
from tests.convert.samples import plain, saved  # noqa: E402
from tests.convert.training import MakesFolder, assert_runs_only_when_trusted, new_job, state_dicts, train  # noqa: E402
from tests.support.ranks import on_ranks  # noqa: E402
from zckpt.convert.state import contents  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def dcp_state(job):
    model, optim = get_state_dict(job["model"], job["optim"])
    return {"model": model, "optim": optim, "sched": job["sched"].state_dict()}


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def sharded(model):
    fully_shard(model)
    # Asked for a mean, the gloo of torch 2.8 gives a sum, and the moments would grow with the number of ranks.
    model.set_force_sum_reduction_for_comms(True)
    return model


def test_what_dcp_wrote_on_four_ranks_resumes_on_three(tmp_path):
    def first(rank):
        train(job := new_job(0, sharded), range(2))
        dcp.save(dcp_state(job), checkpoint_id=tmp_path / "dcp")
        return train(job, range(2, 6))

    def second(rank):
        zckpt.load(tmp_path / "ckpt", job := new_job(1, sharded), reshard=True)
        return train(job, range(2, 6))

    expected = on_ranks(4, first)[0]
    assert expected[0][1] > expected[-1][1], "the scheduler must still have a milestone ahead"
    zckpt.convert(tmp_path / "dcp", tmp_path / "ckpt")
    np.testing.assert_allclose(on_ranks(3, second), [expected] * 3, rtol=1e-5)


def test_dcp_resumes_from_an_export_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_SLAB_ELEMENTS", 16)
    train(job := new_job(0), range(2))
    zckpt.save(tmp_path / "ckpt", job)
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.dcp")

    def resume(rank):
        dcp.load(state := dcp_state(own := new_job(1, sharded)), checkpoint_id=tmp_path / "out.dcp")
        set_state_dict(own["model"], own["optim"], model_state_dict=state["model"], optim_state_dict=state["optim"])
        own["sched"].load_state_dict(state["sched"])
        return train(own, range(2, 6))

    np.testing.assert_allclose(on_ranks(2, resume), [train(job, range(2, 6))] * 2, rtol=1e-5)


def test_the_numbers_that_key_optimizers_and_schedulers_are_restored(tmp_path, caplog):
    train(job := new_job(0), range(1))
    fresh = torch.optim.SGD(job["model"].parameters()).state_dict()
    dcp.save(
        state_dicts(job) | {"fresh": fresh, "scores": {1: 0.5}, "gap": [{}, {"a": 1}]}, checkpoint_id=tmp_path / "dcp"
    )
    zckpt.convert(tmp_path / "dcp", tmp_path / "ckpt")
    state = zckpt.open(tmp_path / "ckpt").state
    assert list(state["optim"]["state"]) == list(range(6))
    assert (state["fresh"], state["sched"]) == (fresh, job["sched"].state_dict())
    assert state["gap"] == [{}, {"a": 1}]
    assert "If those of 'scores' were numbers" in caplog.text


def test_odd_tensors_and_lists_go_both_ways(tmp_path):
    def state_of(base):
        tensors = {"turned": base.T, "offset": base[1:], "none": base[:0], "conj": (base * 1j).conj()}
        return tensors | {"pair": (base[0].clone(), 1), "list": [None, {"n": int(base.sum())}]}

    state = state_of(torch.arange(12.0).reshape(3, 4))
    dcp.save(state, checkpoint_id=str(tmp_path / "dcp"))
    zckpt.convert(tmp_path / "dcp", tmp_path / "ckpt")
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.dcp")
    loaded = state_of(torch.zeros(3, 4))
    loaded = {
        key: torch.zeros(one.shape, dtype=one.dtype) if torch.is_tensor(one) else one for key, one in loaded.items()
    }
    dcp.load(loaded, checkpoint_id=tmp_path / "out.dcp")
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    zckpt.convert(tmp_path / "out.dcp", tmp_path / "back")
    assert saved(tmp_path / "back") == saved(tmp_path / "ckpt")


@pytest.mark.parametrize("place", ["metadata", "item"])
def test_a_pickle_runs_only_when_it_is_trusted(tmp_path, place):
    hook = MakesFolder(tmp_path / "ran")
    dcp.save({"w": torch.ones(1), "hook": hook if place == "item" else None}, checkpoint_id=tmp_path / "dcp")
    if place == "metadata":
        edit_metadata(tmp_path / "dcp", lambda metadata: setattr(metadata, "extra", hook))
    assert_runs_only_when_trusted(tmp_path / "dcp", tmp_path / "ran")


def test_a_subtree_needs_no_trust_in_the_rest(tmp_path):
    dcp.save({"model": {"w": torch.ones(1)}, "hook": MakesFolder(tmp_path / "ran")}, checkpoint_id=tmp_path / "dcp")
    zckpt.convert(tmp_path / "dcp", tmp_path / "out", subtree="model")
    assert saved(tmp_path / "out") == plain({"w": np.ones(1, "float32")})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("part", "field", "value", "words"),
    [
        ("place", "relative_path", "../dcp/__0_0.distcp", "does not lie inside"),
        ("place", "offset", 2**40, "should have at least"),
        ("place", "transform_descriptors", ["stream.zstd/1"], "DCP extensions"),
        ("tensor", "size", torch.Size([5]), "do not cover"),
        ("tensor", "size", torch.Size([3]), "do not cover"),
        ("properties", "dtype", torch.int32, "a chunk is torch.float32"),
    ],
)
def test_metadata_that_does_not_fit_the_files_is_refused(tmp_path, part, field, value, words):
    def change(metadata):
        (place,), tensor = metadata.storage_data.values(), metadata.state_dict_metadata["w"]
        setattr({"place": place, "tensor": tensor, "properties": tensor.properties}[part], field, value)

    dcp.save({"w": torch.ones(4)}, checkpoint_id=tmp_path / "dcp")
    edit_metadata(tmp_path / "dcp", change)
    with pytest.raises(zckpt.CheckpointError, match=words):
        zckpt.convert(tmp_path / "dcp", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_without_its_hidden_file_is_explained(tmp_path):
    dcp.save({"w": torch.ones(4)}, checkpoint_id=tmp_path / "dcp")
    (tmp_path / "dcp/.metadata").unlink()
    with pytest.raises(zckpt.CorruptCheckpointError, match=r"no \.metadata"):
        zckpt.convert(tmp_path / "dcp", tmp_path / "out")


@pytest.mark.parametrize("name", ["meta.pt", "common.pt"])
def test_what_a_framework_saved_beside_dcp_is_merged(tmp_path, caplog, name):
    dcp.save({"model": {"w": torch.ones(1)}, "optim.w": torch.ones(1)}, checkpoint_id=(folder := tmp_path / "dcp"))
    torch.save({"global_step": 7, "best": torch.ones(()), "optim": {"lr": 0.5}}, folder / name)
    zckpt.convert(folder, tmp_path / "out")
    state = zckpt.open(tmp_path / "out").state
    assert set(state) == {"model", "optim.w", "global_step", "best", "optim.lr"}
    assert (state["global_step"], state["best"][...], state["optim.lr"]) == (7, 1, 0.5)
    assert "WARNING" not in caplog.text


def test_what_cannot_be_merged_is_named(tmp_path, caplog):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=(folder := tmp_path / "dcp"))
    torch.save({"w": 0, "args": object(), "iteration": 7}, folder / "common.pt")
    (folder / "scheduler.bin").write_text("theirs")
    zckpt.convert(folder, tmp_path / "restricted")
    assert list(zckpt.open(tmp_path / "restricted").state) == ["w", "iteration"]
    assert re.search(r"'args' in \S+common\.pt is not converted.*trust_pickle", caplog.text)
    assert "not 'scheduler.bin'" in caplog.text
    zckpt.convert(folder, tmp_path / "trusted", trust_pickle=True)
    assert saved(tmp_path / "trusted") == plain({"w": np.ones(1, "float32"), "iteration": 7})
    assert re.findall(r"'(\w+)' in \S+ is not converted", caplog.text) == ["w", "args"] * 2


def halving(step):
    return 0.5**step


SCHEDULERS = {
    "float milestones": lambda optim: schedulers.MultiStepLR(optim, [0.5 * 6, 0.5 * 8]),
    "a function and a partial": lambda optim: schedulers.LambdaLR(optim, [halving, partial(halving)]),
    "a partial and a function": lambda optim: schedulers.LambdaLR(optim, [partial(halving), halving]),
    "cyclic": lambda optim: schedulers.CyclicLR(optim, 0.01, 0.1, 2, scale_fn=partial(halving), cycle_momentum=False),
    "nested": lambda optim: schedulers.SequentialLR(
        optim, [schedulers.LinearLR(optim), schedulers.MultiStepLR(optim, [2, 3])], [1]
    ),
}


def job_with(scheduler, seed):
    job = new_job(seed)
    return job | {"sched": scheduler(job["optim"])}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_what_flattening_drops_is_restored(tmp_path, kind, steps):
    train(job := job_with(SCHEDULERS[kind], 0), range(steps))
    dcp.save(state_dicts(job), checkpoint_id=tmp_path / "dcp")
    zckpt.convert(tmp_path / "dcp", tmp_path / "ckpt", packed=True)
    assert zckpt.open(tmp_path / "ckpt").state["sched"] == job["sched"].state_dict()
    zckpt.load(tmp_path / "ckpt", resumed := job_with(SCHEDULERS[kind], 1))
    assert train(resumed, range(steps, 6)) == train(job, range(steps, 6))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_scheduler_resumes_though_dcp_dropped_all_of_its_functions(tmp_path, is_nested):
    def scheduler(optim):
        inner = schedulers.LambdaLR(optim, partial(halving))
        return schedulers.SequentialLR(optim, [schedulers.LinearLR(optim), inner], [1]) if is_nested else inner

    train(job := job_with(scheduler, 0), range(2))
    dcp.save(state_dicts(job), checkpoint_id=tmp_path / "dcp")
    zckpt.convert(tmp_path / "dcp", tmp_path / "ckpt", packed=True)
    zckpt.load(tmp_path / "ckpt", resumed := job_with(scheduler, 1))
    assert train(resumed, range(2, 6)) == train(job, range(2, 6))


def test_an_export_names_what_dcp_has_no_place_for_and_brings_it_back(tmp_path, caplog):
    state = {"by_number": {1: 0.5}, "nothing": {}, "pair": (np.ones(2), {})}
    zckpt.save(tmp_path / "ckpt", state, step=3)
    zckpt.convert(tmp_path / "ckpt", tmp_path / "out.dcp")
    assert re.findall(r"no place for [^:]*: ('\w+')\.", caplog.text) == ["'by_number'", "'nothing'"]
    zckpt.convert(tmp_path / "out.dcp", tmp_path / "back")
    assert saved(tmp_path / "back") == plain(state)
