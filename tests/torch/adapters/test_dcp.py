"""The DCP adapters, through DCP's own entry points. These also pin what `dcp_frames` reads from its frames."""

import copy
import pickle
import subprocess
import sys
import threading
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import zckpt
from tests.support.ranks import on_ranks
from zckpt.torch import StorageReader, StorageWriter
from zckpt.torch.adapters import dcp_frames

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# torch 2.9 added `use_collectives`, and gave `async_save` its `no_dist` and `async_stager`.
IS_TORCH_2_8 = torch.__version__ < "2.9"


def blocking(state, path, **options):
    dcp.save(state, storage_writer=StorageWriter(path), **options)


def in_background(state, path, **options):
    dcp.async_save(state, storage_writer=StorageWriter(path), **options).result()


def public_blocking(state, path, **options):
    dcp.save(**StorageWriter(path).arguments(state, **options))


def public_in_background(state, path, **options):
    dcp.async_save(**StorageWriter(path).arguments(state, **options)).result()


def plain_load(state, path, **options):
    dcp.load(state, storage_reader=StorageReader(path, **options))


def public_load(state, path, **options):
    dcp.load(**StorageReader(path, **options).arguments(state))


ROUTES = [
    (blocking, plain_load),
    (in_background, plain_load),
    (public_blocking, public_load),
    (public_in_background, public_load),
]
every_route = pytest.mark.parametrize(("save", "load"), ROUTES)
both_loads = pytest.mark.parametrize("load", [plain_load, public_load])


def failure(call, *args, **options):
    """The error inside DCP's wrapper, which is not even an Exception."""
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*args, **options)
    return next(iter(caught.value.failures.values()))[0]


def build(seed, wrap=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 6), nn.Linear(6, 11, bias=False))
    model[2].weight = model[0].weight
    model = wrap(model) if wrap else model
    optim = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.MultiStepLR(optim, [1, 3])}


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.arange(11)).square().mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["sched"].step()
    return state


def contents(state):
    optim = state["optim"]
    tensors = [one for param in state["model"].parameters() for one in (param, *optim.state[param].values())]
    whole = [one.full_tensor() if isinstance(one, DTensor) else one for one in tensors]
    return [one.tolist() for one in whole], optim.param_groups[0]["lr"]


class App:
    """The wrapper that DCP's tutorial recommends."""

    def __init__(self, state):
        self.model, self.optim = state["model"], state["optim"]

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optim), strict=True))

    def load_state_dict(self, saved):
        set_state_dict(self.model, self.optim, model_state_dict=saved["model"], optim_state_dict=saved["optim"])


def test_adapters_are_imported_only_when_asked_for():
    code = """
import sys, zckpt.torch.runtime
assert not {"torch.distributed.checkpoint", "lightning", "lightning_fabric"} & set(sys.modules)
sys.modules["lightning"] = sys.modules["lightning_fabric"] = None
from zckpt.torch import *
assert StorageWriter and not hasattr(zckpt.torch, "Other")
zckpt.torch.CheckpointIO
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Install zckpt with its `lightning` extra" in result.stderr.splitlines()[-1]


@every_route
def test_nesting_and_types_survive_without_pickle(tmp_path, save, load, monkeypatch):
    for module, name in ((torch, "save"), (torch, "load"), (pickle, "loads"), (pickle, "load"), (pickle, "dump")):
        monkeypatch.delattr(module, name)
    values = {"counts": Counter({3: 1}), 7: (1, 2.5), "empty": {}, "a.b": {"c": {1, 2}}, "path": Path("x")}
    save({"values": values, "array": np.arange(3), "list": [torch.ones(2), "text"]}, tmp_path / "c")
    assert zckpt.verify(tmp_path / "c").ok
    assert repr(zckpt.open(tmp_path / "c").state["values"]) == repr(values)

    array = np.zeros(3, int)
    state = {"values": None, "array": array, "list": [torch.zeros(2), ""]}
    load(state, tmp_path / "c")
    assert repr(state["values"]) == repr(values)
    assert array.tolist() == [0, 1, 2]
    assert (state["list"][0].tolist(), state["list"][1]) == ([1, 1], "text")


@every_route
def test_live_objects_are_saved_as_zckpt_saves_them(tmp_path, save, load):
    state = train(build(0), 2)
    save(state, tmp_path / "dcp")
    zckpt.save(tmp_path / "own", state)
    assert list(zckpt.open(tmp_path / "dcp")) == list(zckpt.open(tmp_path / "own"))
    assert not (tmp_path / "dcp/arrays/model/2.weight").exists()  # tied to 0.weight

    first, second = build(1), build(2)
    zckpt.load(tmp_path / "dcp", first)
    load(second, tmp_path / "own")
    wanted = contents(train(state, 3))
    assert contents(train(first, 3)) == contents(train(second, 3)) == wanted


def test_an_optimizer_saved_by_position_loads_into_a_live_one(tmp_path):
    state, fresh = train(build(0), 2), build(1)
    blocking({key: value.state_dict() for key, value in state.items()}, tmp_path / "c")
    zckpt.load(tmp_path / "c", fresh)
    assert contents(train(fresh, 2)) == contents(train(state, 2))


@both_loads
def test_moments_keep_their_dtype(tmp_path, load):
    state = train(build(0), 1)
    state["model"].bfloat16()
    blocking(state, tmp_path / "c")
    fresh = build(1, lambda model: model.bfloat16())
    load(fresh, tmp_path / "c")
    assert contents(fresh) == contents(state)


def test_fsdp_state_dicts_reshard_and_cross_over(tmp_path):
    def write(rank):
        state = train(build(0, sharded), 2)
        blocking(App(state).state_dict(), tmp_path / "dicts")
        in_background({"app": App(state)}, tmp_path / "app")
        zckpt.save(tmp_path / "own", state)
        return contents(state)

    def read(rank):
        states = [build(seed, sharded) for seed in (1, 2, 3, 4)]
        dcp.load({"app": App(states[0])}, storage_reader=StorageReader(tmp_path / "app"))
        dicts = App(states[1]).state_dict()
        dcp.load(dicts, storage_reader=StorageReader(tmp_path / "own"))
        App(states[1]).load_state_dict(dicts)
        dcp.load(states[2], storage_reader=StorageReader(tmp_path / "own"))
        del states[3]["sched"]
        zckpt.load(tmp_path / "dicts", states[3], reshard=True)
        return [contents(state) for state in states]

    wanted = on_ranks(3, write)[0]
    assert on_ranks(2, read) == [[wanted] * 4] * 2
    assert [one.ranks for one in zckpt.open(tmp_path / "dicts").regions("model/0.weight")] == [(0,), (1,), (2,)]

    metadata = StorageReader(tmp_path / "app").read_metadata()
    weight = metadata.state_dict_metadata["app.model.0.weight"]
    assert (weight.size, weight.properties.dtype) == ((11, 6), torch.float32)
    assert [(chunk.offsets[0], chunk.sizes[0]) for chunk in weight.chunks] == [(0, 4), (4, 4), (8, 3)]
    assert isinstance(metadata.state_dict_metadata["app.optim.param_groups.0.lr"], dcp.BytesStorageMetadata)
    assert metadata.planner_data["app.model.0.weight"] == ("app", "model", "0.weight")


def test_the_ranks_are_those_that_dcp_was_given(tmp_path):
    def job(rank):
        pair, found = dist.new_group([1, 2]), []
        own, _ = dist.new_subgroups(1)
        for save in (blocking, in_background):
            for name, options in ((f"alone{rank}", {"no_dist": True}), ("pair", {"process_group": pair})):
                if IS_TORCH_2_8 and save is in_background and name != "pair":
                    options = {"process_group": own}
                if name != "pair" or rank:
                    path, state = tmp_path / save.__name__ / name, {"mine": zckpt.PerRank(None)}
                    save({"mine": zckpt.PerRank(rank)}, path, **options)
                    dcp.load(state, storage_reader=StorageReader(path), **options)
                    found.append((zckpt.open(path).world_size, state["mine"].value))
        return found

    assert on_ranks(3, job) == [[(1, 0)] * 2, [(1, 1), (2, 1)] * 2, [(1, 2), (2, 2)] * 2]


def test_replicas_that_differ_are_refused_unless_asked(tmp_path):
    def job(rank):
        state = {"mean": torch.full((2,), rank + 5)}
        error = failure(blocking, state, tmp_path / "c")
        options = {} if IS_TORCH_2_8 else {"use_collectives": False}
        dcp.save(state, storage_writer=StorageWriter(tmp_path / "c", replicas="lowest"), **options)
        return type(error)

    assert on_ranks(2, job) == [zckpt.ReplicaMismatchError] * 2
    assert zckpt.open(tmp_path / "c")["mean"][...].tolist() == [5, 5]


@pytest.mark.parametrize("is_public", [False, True])
def test_background_saves_overlap_training_and_other_saves(tmp_path, is_public):
    def job(rank):
        state = build(0, nn.parallel.DistributedDataParallel)
        writer, planner = StorageWriter(), dcp.DefaultSavePlanner
        futures, history = [], []
        for step in range(6):
            history.append(contents(train(state, 1)))
            options = {"state_dict": state, "storage_writer": writer, "checkpoint_id": tmp_path / str(step)}
            options["planner"] = planner(enable_plan_caching=True)
            if is_public:
                options = StorageWriter(tmp_path / str(step)).arguments(state)
            if step % 3 == 2:
                dcp.save(**options)
            else:
                futures.append(dcp.async_save(**options))
            for _ in range(20):
                dist.all_reduce(torch.ones(100))
        assert all(isinstance(future.result(), dcp.Metadata) for future in futures)
        return history

    for step, wanted in enumerate(on_ranks(2, job)[0]):
        state = build(1)
        zckpt.load(tmp_path / str(step), state, reshard=True)
        assert contents(state) == wanted


def test_a_background_save_returns_early_with_the_values_of_the_call(tmp_path, monkeypatch):
    from zckpt.storage.local.storage import LocalStorage

    changed, begin = threading.Event(), LocalStorage.begin
    monkeypatch.setattr(LocalStorage, "begin", lambda *args, **options: changed.wait(60) and begin(*args, **options))
    state = {"w": torch.ones(3), "seen": [1]}
    future = dcp.async_save(state, storage_writer=StorageWriter(tmp_path / "c", step=4))
    state["w"].zero_()
    state["seen"].append(2)
    assert not future.done()
    changed.set()
    future.result()
    saved = zckpt.open(tmp_path / "c")
    assert (saved["w"][...].tolist(), saved.state["seen"], saved.step) == ([1, 1, 1], [1], 4)


def test_a_background_failure_is_raised_once_by_the_future(tmp_path):
    blocking({"step": 1}, tmp_path / "c")
    future = dcp.async_save({"step": 2}, storage_writer=StorageWriter(tmp_path / "c"))
    dcp.save({"step": 3}, storage_writer=StorageWriter(tmp_path / "c", overwrite=True))
    assert isinstance(failure(future.result), zckpt.CheckpointExistsError)
    assert zckpt.open(tmp_path / "c").state == {"step": 3}


def test_damage_leaves_the_state_untouched_on_every_rank(tmp_path):
    def job(rank):
        def state(value):
            shard = zckpt.Shard(torch.full((2,), value), shape=[4], offset=[2 * rank])
            return {"inner": {"w": shard, "path": Path(str(value))}, "step": value}

        blocking(state(1), tmp_path / "c")
        if rank == 0:
            (tmp_path / "c/arrays/inner/w/c.1").write_bytes(bytes(16))
        dist.barrier()
        target = state(9)
        error = failure(plain_load, target, tmp_path / "c")
        assert type(failure(public_load, target, tmp_path / "c")) is type(error)
        return type(error), target["inner"]["w"].local.tolist(), target["inner"]["path"], target["step"]

    assert on_ranks(2, job) == [(zckpt.CorruptCheckpointError, [9, 9], Path("9"), 9)] * 2


@pytest.mark.filterwarnings("ignore:.*has entries that the state lacks")
def test_a_state_may_be_part_of_the_checkpoint_but_must_match_it(tmp_path):
    zckpt.save(tmp_path / "c", {"model": {"a": torch.ones(2), "b": torch.ones(3)}, "step": 1})

    def load(model, planner=None, **options):
        dcp.load({"model": model}, storage_reader=StorageReader(tmp_path / "c", **options), planner=planner)
        return {name: tensor.tolist() for name, tensor in model.items()}

    with pytest.warns(RuntimeWarning, match="not loaded: 'model/b'"):
        assert load({"a": torch.zeros(2)}) == {"a": [1, 1]}
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    for name, wrong, planner in (
        ("new", torch.zeros(1), None),
        ("b", torch.zeros(4), partial),
        ("b", torch.zeros(3, dtype=torch.half), None),
    ):
        model = {"a": torch.zeros(2), name: wrong}
        error = failure(load, model, planner)
        assert isinstance(error, zckpt.StateMismatchError)
        assert f"model/{name}" in str(error)
        assert not model["a"].any()
    assert load({"a": torch.zeros(2), "new": torch.zeros(1)}, partial) == {"a": [1, 1], "new": [0]}
    assert load({"c": torch.zeros(3, dtype=torch.half)}, rename={"b": "c"}, cast=True) == {"c": [1, 1, 1]}


def test_a_missing_checkpoint_or_path_is_named(tmp_path):
    error = failure(dcp.load, {"step": 0}, storage_reader=StorageReader(), checkpoint_id=tmp_path / "none")
    assert isinstance(error, zckpt.CheckpointNotFoundError)
    errors = on_ranks(2, lambda rank: str(failure(blocking, {"step": 0}, None if rank else tmp_path / "c")))
    assert all("rank 1: There is no path" in error for error in errors)
    assert StorageWriter.validate_checkpoint_id(tmp_path)
    assert not StorageReader.validate_checkpoint_id("")


def test_custom_planners_are_refused_not_ignored(tmp_path):
    class Saving(dcp.DefaultSavePlanner):
        pass

    class Loading(dcp.DefaultLoadPlanner):
        pass

    assert "Saving does would be lost" in str(failure(blocking, {"step": 1}, tmp_path / "c", planner=Saving()))
    with pytest.raises(zckpt.CheckpointError, match="Saving does would be lost"):
        in_background({"step": 1}, tmp_path / "c", planner=Saving())
    blocking({"step": 1}, tmp_path / "c")
    state = {"step": 0}
    error = failure(dcp.load, state, storage_reader=StorageReader(tmp_path / "c"), planner=Loading())
    assert "Loading does would be lost" in str(error)
    assert state == {"step": 0}


def test_other_ways_of_staging_are_refused(tmp_path):
    state, path = {"w": torch.ones(1)}, tmp_path / "c"
    with pytest.raises(zckpt.CheckpointError, match="without async_stager"):
        in_background(state, path, async_checkpointer_type=AsyncCheckpointerType.PROCESS)
    with pytest.raises(zckpt.CheckpointError, match=r"only through dcp\.save"):
        StorageWriter(path).stage(state)
    assert not path.exists()


@pytest.mark.skipif(IS_TORCH_2_8, reason="torch 2.8 has no async_stager")
def test_other_stagers_are_refused(tmp_path):
    state, path = {"w": torch.ones(1)}, tmp_path / "c"
    simple = staging.BlockingAsyncStager()
    assert "without async_stager" in str(failure(in_background, state, path, async_stager=simple))
    for stager in (simple, staging.DefaultStager(staging.StagingOptions(False, False, False, False))):
        with pytest.raises(zckpt.CheckpointError, match="without async_stager"):
            dcp.async_save(**StorageWriter(path).arguments(state), async_stager=stager)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_deprecated_entry_points_work(tmp_path):
    dcp.save_state_dict({"w": torch.ones(2), "step": 3}, StorageWriter(tmp_path / "c"), no_dist=True)
    state = {"w": torch.zeros(2), "step": 0}
    dcp.load_state_dict(state, StorageReader(tmp_path / "c"), no_dist=True)
    assert (state["w"].tolist(), state["step"]) == ([1, 1], 3)


def test_the_public_route_reshards_within_groups_and_uses_no_collective_of_theirs(tmp_path):
    def job(rank):
        pair = dist.new_group([1, 2])
        state = train(build(0, sharded), 2)
        wanted = contents(state)
        public_blocking(state, tmp_path / "live")
        public_in_background({"app": App(state)}, tmp_path / "app")

        # The dict of an optimizer that has not stepped has nothing that could take a share of the moments.
        fresh = build(1, sharded)
        for load in (plain_load, public_load):
            with pytest.warns(RuntimeWarning, match="'optim' got whole tensors"):
                load({"model": fresh["model"], "optim": fresh["optim"].state_dict()}, tmp_path / "live")
        if rank == 0:
            return wanted, wanted, wanted

        mesh = DeviceMesh.from_group(pair, "cpu")
        live, wrapped = (build(seed, lambda model: fully_shard(model, mesh=mesh)) for seed in (2, 3))
        dcp.load(**StorageReader(tmp_path / "app").arguments({"app": App(wrapped)}, group=pair))
        collectives = pair._get_sequence_number_for_group()
        dcp.load(**StorageReader(tmp_path / "live").arguments(live, group=pair))
        public_in_background(live, tmp_path / "pair", group=pair)
        public_blocking(live, tmp_path / "blocking", group=pair)
        in_background(live, tmp_path / "plain", process_group=pair)
        assert pair._get_sequence_number_for_group() == collectives
        return wanted, contents(live), contents(wrapped)

    for wanted, live, wrapped in on_ranks(3, job):
        assert live == wrapped == wanted
    assert zckpt.open(tmp_path / "pair").world_size == 2


def test_the_public_route_takes_any_top_level_key_and_an_empty_state(tmp_path):
    saved, fresh = train(build(0), 1), build(1)
    public_blocking({1: App(saved), "1st": 5, "empty": {}}, tmp_path / "c")
    app = App(fresh)
    state = {1: app, "1st": 0, "empty": None}
    public_load(state, tmp_path / "c")
    assert state == {1: app, "1st": 5, "empty": {}}
    assert contents(fresh)[0] == contents(saved)[0]
    public_load(state := {}, tmp_path / "c")
    assert state == {}


def test_an_untested_torch_has_the_public_route_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.130.0")
    state = {"w": torch.ones(1), "inner": {"path": Path("saved")}}
    target = {"w": torch.zeros(1), "inner": {"path": Path("own")}}
    with monkeypatch.context() as patch:
        if not IS_TORCH_2_8:
            patch.delattr(dcp_frames, "inspect")
        public_blocking(state, tmp_path / "a")
        public_in_background(state, tmp_path / "b")
        public_load(loaded := copy.deepcopy(target), tmp_path / "b")
    assert loaded == state
    assert "w" in StorageReader(tmp_path / "a").read_metadata().state_dict_metadata

    with pytest.raises(zckpt.CheckpointError, match=r"writer\.arguments"):
        in_background(state, tmp_path / "c")
    assert "writer.arguments" in str(failure(blocking, state, tmp_path / "c"))
    assert "reader.arguments" in str(failure(plain_load, target, tmp_path / "a"))
    assert target == {"w": 0, "inner": {"path": Path("own")}}
    assert not (tmp_path / "c").exists()


def test_arguments_serve_one_call_and_cannot_be_overridden(tmp_path):
    state, writer = {"w": torch.ones(1)}, StorageWriter(tmp_path / "c", overwrite=True)
    with pytest.raises(TypeError, match="checkpoint_id"):
        dcp.async_save(**writer.arguments(state), checkpoint_id=tmp_path / "other")
    assert "passed whole" in str(failure(dcp.save, **writer.arguments(state) | {"planner": None}))
    assert "passed whole" in str(failure(dcp.save, **writer.arguments(state) | {"state_dict": state}))
    assert not list(tmp_path.iterdir())

    arguments = writer.arguments(state)
    staged = arguments["storage_writer"].stage(arguments["state_dict"])
    with pytest.raises(zckpt.CheckpointError, match="async_checkpointer_type"):
        pickle.dumps(staged)  # as DCP would, to send it to its checkpoint process
    assert "serves one DCP call" in str(failure(dcp.save, **arguments))
    public_load(state, tmp_path / "c")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("entry_point", [dcp.load, dcp.load_state_dict])
@pytest.mark.parametrize("step", ["set_up_planner", "create_local_plan", "create_global_plan", "finish_plan", None])
def test_the_callers_dict_is_unchanged_wherever_a_load_fails(tmp_path, entry_point, step):
    def fail(*args, **options):
        raise KeyboardInterrupt

    class Reader(StorageReader):
        prepare_global_plan = fail

    planner = None if step is None else type("Failing", (dcp.DefaultLoadPlanner,), {step: fail})()
    zckpt.save(tmp_path / "c", {"w": torch.ones(1), "inner": {"path": Path("saved")}})
    weight, inner = torch.zeros(1), {"path": Path("own")}
    state = {"w": weight, "inner": inner}
    failure(entry_point, state, storage_reader=Reader(tmp_path / "c"), planner=planner, no_dist=True)
    assert state == {"w": 0, "inner": {"path": Path("own")}}
    assert state["w"] is weight
    assert state["inner"] is inner


@both_loads
def test_a_scheduler_is_checked_against_the_order_of_its_groups(tmp_path, load):
    def build_groups(order):
        model = nn.Linear(2, 2)
        groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.2}]
        optim = torch.optim.SGD(groups[::order])
        return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.CosineAnnealingLR(optim, 9)}

    blocking(build_groups(1), tmp_path / "c")
    assert isinstance(failure(load, build_groups(-1), tmp_path / "c"), zckpt.StateMismatchError)


@both_loads
def test_what_is_not_loaded_is_named_once(tmp_path, load):
    class Lenient:
        def __init__(self, layers):
            self.model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers)))

        def state_dict(self):
            return self.model.state_dict()

        def load_state_dict(self, saved):
            self.model.load_state_dict(saved, strict=False)

    def warned(state, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            load(state, tmp_path / "c", **options)
        return [str(one.message) for one in caught if one.category is RuntimeWarning]

    saved, short = Lenient(2), Lenient(1)
    blocking({"app": saved, "step": 1}, tmp_path / "c")
    (text,) = warned({"app": short})
    assert "app/1.weight" in text
    assert torch.equal(short.model[0].weight, saved.model[0].weight)
    assert warned({"app": short}, exclude="app/1.weight") == []
    assert "app/2.weight" in str(failure(load, {"app": Lenient(3)}, tmp_path / "c"))
    (text,) = warned({"app": {"0.weight": torch.zeros(3)}}, strict=False)
    assert "app/0.weight" in text

    # Below the top level it is the engine that calls the object's methods, and that warns.
    zckpt.save(tmp_path / "c", {"run": {"app": saved, "w": torch.ones(1), "other": torch.ones(1)}}, overwrite=True)
    texts = warned({"run": {"app": Lenient(1), "w": torch.zeros(1)}})
    assert [sum(name in text for text in texts) for name in ("run/app/1.weight", "run/other")] == [1, 1]


@both_loads
def test_moments_that_a_load_makes_have_their_order_in_memory(tmp_path, load):
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    optim, fresh = (torch.optim.AdamW(model.parameters(), fused=True) for _ in range(2))
    model(torch.ones(1, 2, 3, 3)).sum().backward()
    optim.step()
    blocking({"optim": optim.state_dict()}, tmp_path / "c")
    load(state := {"optim": fresh.state_dict()}, tmp_path / "c")
    torch.testing.assert_close(state["optim"]["state"], optim.state_dict()["state"], check_stride=True)


@both_loads
def test_the_lenient_retry_hides_nothing_that_a_load_hook_finds(tmp_path, load):
    def drop_bias(module, saved, *args):
        del saved["bias"]

    blocking({"model": nn.Linear(2, 2)}, tmp_path / "c")
    model = nn.Linear(2, 2)
    model.register_load_state_dict_pre_hook(drop_bias)
    before = model.weight.clone()
    assert "bias" in str(failure(load, {"model": model}, tmp_path / "c"))
    assert torch.equal(model.weight, before)
