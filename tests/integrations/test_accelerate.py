"""The recipe in docs/integrations/accelerate.md, and prepared loaders. The right answer is an unbroken run."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import zckpt
from tests.support.ranks import Died, on_ranks, outcomes
from zckpt.torch import ElasticSampler

accelerate = pytest.importorskip("accelerate")
DATA = list(range(23))


def new_accelerator(fsdp=False, **loader_options):
    if dist.is_initialized():  # Accelerate finds the group running, and so never uses the port
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    plugin = None
    if fsdp:
        # Accelerate offers FSDP only where it sees accelerators. All else then runs on gloo as it would there.
        shared = accelerate.PartialState(cpu=True)
        if shared.distributed_type is accelerate.DistributedType.MULTI_CPU:
            shared.distributed_type = accelerate.DistributedType.MULTI_GPU
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    config = accelerate.DataLoaderConfiguration(**loader_options)
    return accelerate.Accelerator(cpu=not fsdp, fsdp_plugin=plugin, dataloader_config=config)


def new_model():
    return nn.Sequential(nn.Linear(1, 7), nn.Dropout(0.3), nn.Linear(7, 1))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).tolist()


def train(rank, folder, fsdp, seed, dies_at=None, stops=False):
    """Each step's batch and whole state, by step. With `stops`, only the state that was restored."""
    accelerator = new_accelerator(fsdp)
    torch.manual_seed(seed)
    model = new_model()
    optim = torch.optim.AdamW(model.parameters(), lr=0.1)
    sched = torch.optim.lr_scheduler.StepLR(optim, 4, 0.9)
    model, optim, sched, loader = accelerator.prepare(model, optim, sched, DataLoader(DATA, 2, shuffle=True))
    assert isinstance(next(model.parameters()), DTensor) == fsdp
    torch.manual_seed(10 * seed + rank)
    state = {"model": model, "optim": optim, "sched": sched, "rng": zckpt.RngState()}
    state["loader"] = zckpt.PerRank(loader, on_reshard="keep")

    def snapshot():
        moments = [[whole(one) for _, one in sorted(optim.state[param].items())] for param in model.parameters()]
        return [whole(param) for param in model.parameters()], moments, sched.state_dict()

    with zckpt.CheckpointManager(folder, every_steps=4) as run:
        step = run.restore(state, reshard=True) or 0
        history = {step: (None, snapshot())} if step else {}
        while loader.iteration < 3 and not stops:
            for batch in loader:
                accelerator.backward((model(batch[:, None] / 23) - 1).square().mean())
                optim.step()
                sched.step()
                optim.zero_grad()
                step += 1
                history[step] = batch.tolist(), snapshot()
                run.save(step, state)
                if step == dies_at:
                    run.wait()
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
    return history


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp2"])
def test_killed_training_resumes_bit_for_bit_and_on_another_count(tmp_path, fsdp):
    def unbroken_then_killed(rank):
        torch.save(train(rank, tmp_path / "unbroken", fsdp, 0), tmp_path / f"{rank}.pt")
        train(rank, tmp_path / "run", fsdp, 0, dies_at=10)

    assert outcomes(2, unbroken_then_killed) == [Died(-signal.SIGKILL)] * 2
    unbroken = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert on_ranks(3, train, tmp_path / "run", fsdp, 1, None, True) == [{8: (None, unbroken[0][8][1])}] * 3
    for history, wanted in zip(on_ranks(2, train, tmp_path / "run", fsdp, 1), unbroken, strict=True):
        assert history.pop(8)[1] == wanted[8][1]
        assert history == {step: wanted[step] for step in range(9, 19)}
    zckpt.load(tmp_path / "run" / "step_00000016", {"model": (bare := new_model())}, reshard=True)
    assert list(map(whole, bare.parameters())) == unbroken[0][16][1][0]


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (100 * self.epoch + index for index in DATA)


class Numbered(list):
    """Each sample also tells how many were read before it."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return 100 * self.reads + index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


LOADERS = {
    "in order": lambda: DataLoader(DATA, 2),
    "shuffled": lambda: DataLoader(DATA, 2, shuffle=True),
    "generator": lambda: DataLoader(
        DATA, 2, shuffle=True, generator=torch.Generator().manual_seed(torch.initial_seed())
    ),
    "torchdata": lambda: StatefulDataLoader(DATA, 2, shuffle=True),
    "weighted": lambda: DataLoader(DATA, 2, sampler=WeightedRandomSampler([1] * 23, 23)),
    "stream": lambda: DataLoader(Stream(), 2),
    "dataset with state": lambda: DataLoader(Numbered(DATA), 2, shuffle=True),
    "workers": lambda: DataLoader(DATA, 2, shuffle=True, num_workers=1, persistent_workers=True),
}


def build(kind, seed, **options):
    accelerator = new_accelerator(**options)
    torch.manual_seed(seed)
    loader = accelerator.prepare(LOADERS[kind]())
    torch.manual_seed(10 * seed + accelerator.process_index)
    return {"loader": loader, "rng": zckpt.RngState()}


def events(state):
    """The usual loop, pausing wherever a script might save. The random number stands for dropout."""
    loader = state["loader"]
    yield "start"
    while loader.iteration < 3:
        for batch in loader:
            yield batch.tolist(), loader.end_of_dataloader, loader.remainder, torch.rand(()).item()
        yield "end of epoch"


def check_resumes(folder, kind, first_saves=("second epoch",), **options):
    """A run saves at several pauses, and each of those checkpoints is resumed by a run with another seed."""
    wanted = list(events(build(kind, 0, **options)))
    edge = wanted.index("end of epoch")
    pauses = {
        "start": [0, 3, edge - 1, edge],
        "first epoch": [3, edge + 1],
        "second epoch": [edge + 2, 2 * edge - 2, 2 * edge - 1, 2 * edge, 3 * edge - 2],
        "first batch": [1, edge - 1],
        "last batch": [2 * edge - 1],
    }
    for first in first_saves:
        state, seen = build(kind, 0, **options), []
        for at, event in enumerate(events(state)):
            seen.append(event)
            if at in pauses[first]:
                zckpt.save(folder / str(at), state, overwrite=True)
        assert seen == wanted, f"saving disturbs {kind} with {options}"
        for at in pauses[first]:
            zckpt.load(folder / str(at), state := build(kind, 1, **options))
            if at == pauses[first][0]:
                zckpt.save(folder / "again", state, overwrite=True)
                zckpt.load(folder / "again", state := build(kind, 2, **options))
            assert list(events(state))[1:] == wanted[at + 1 :], f"{kind} with {options}, after event {at} of {first}"


def check_all_loaders(rank, folder):
    warnings.simplefilter("error", RuntimeWarning)
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method("fork", force=True)
    gc.disable()  # a loader that the collector finds waits 5 s for its persistent workers
    gc.freeze()  # a first save within an epoch searches the heap, and need not look at what the imports left
    for stateful, dispatching in itertools.product([False, True], repeat=2):
        options = {"use_stateful_dataloader": stateful, "dispatch_batches": dispatching}
        check_resumes(folder, "shuffled", ("start", "first epoch", "second epoch"), **options)
        check_resumes(folder, "stream", ("first epoch",), **options)
        check_resumes(folder, "torchdata", ("first epoch",), **options)
    check_resumes(folder, "in order", ("first epoch",), split_batches=True)
    check_resumes(folder, "shuffled", ("first epoch", "last batch"), use_seedable_sampler=True)
    check_resumes(folder, "generator", ("first epoch", "last batch"))
    check_resumes(folder, "weighted", ("start",))
    check_resumes(folder, "dataset with state", use_stateful_dataloader=True)
    try:
        check_resumes(folder, "workers")
        check_resumes(folder, "workers", ("first batch",), use_stateful_dataloader=True, use_seedable_sampler=True)
    finally:
        for worker in multiprocessing.active_children():  # persistent ones would outlive the suite
            worker.kill()


@pytest.mark.parametrize("size", [1, 2])
def test_prepared_loaders_resume_with_the_same_batches_and_dropout(tmp_path, size):
    on_ranks(size, check_all_loaders, tmp_path, backend="gloo" if size > 1 else None, timeout=600)


@pytest.fixture
def _alone():
    """Accelerate's state is global."""
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def take(state, steps=None):
    return [batch.tolist() for batch in itertools.islice(state["loader"], steps)]


@pytest.mark.usefixtures("_alone")
@pytest.mark.filterwarnings("error::RuntimeWarning")
class TestOneProcess:
    @pytest.mark.parametrize("way", ["restored first", "stateful", "neither"])
    def test_a_save_after_break_goes_on_or_warns(self, tmp_path, way):
        options = {"use_stateful_dataloader": way == "stateful"}
        wanted, state = take(build("shuffled", 0, **options)), build("shuffled", 0, **options)
        if way == "restored first":
            with zckpt.CheckpointManager(tmp_path / "empty") as run:
                run.restore(state)
        take(state, 4)
        with pytest.warns(RuntimeWarning, match="begins that epoch") if way == "neither" else contextlib.nullcontext():
            zckpt.save(tmp_path / "c", state)
            zckpt.load(tmp_path / "c", state := build("shuffled", 1, **options))
        assert take(state) == wanted[4:] if way != "neither" else len(take(state)) == 12

    def test_an_order_that_cannot_be_recovered_warns(self, tmp_path):
        running = iter((state := build("weighted", 0))["loader"])
        next(running)
        with pytest.warns(RuntimeWarning, match="order cannot be recovered"):
            zckpt.save(tmp_path / "c", state)
        with pytest.warns(RuntimeWarning, match="'loader' was saved in a pass whose order"):
            zckpt.load(tmp_path / "c", state)

    def test_an_iterator_that_looked_at_a_first_batch_is_not_taken_for_the_loop(self, tmp_path):
        for steps in (4, None):
            next(peek := iter((state := build("in order", 0))["loader"]))
            running = iter(state["loader"])
            list(itertools.islice(running, steps))
            zckpt.save(tmp_path / "c", state, overwrite=True)
            zckpt.load(tmp_path / "c", state := build("in order", 0))
            assert len(take(state)) == 12 - (steps or 0)
            peek.close()

    def test_a_followed_loader_can_still_be_pickled(self, tmp_path):
        zckpt.save(tmp_path / "c", state := build("in order", 0))
        wanted = take(state)
        assert take({"loader": pickle.loads(pickle.dumps(state["loader"]))}) == wanted

    def test_accelerate_can_still_turn_a_followed_loaders_padding_off(self, tmp_path):
        loader = accelerate.data_loader.prepare_data_loader(DataLoader(DATA, 2), num_processes=5, process_index=4)
        zckpt.save(tmp_path / "c", state := {"loader": loader})
        loader.batch_sampler.even_batches = False  # as `join_uneven_inputs` does
        assert take(state) == [[8, 9], [18, 19]]

    @pytest.mark.parametrize("options", [{}, {"use_seedable_sampler": True}, {"use_stateful_dataloader": True}])
    def test_a_loader_is_put_back_when_a_module_refuses(self, tmp_path, options):
        zckpt.save(tmp_path / "start", state := build("generator", 0, **options))
        take(state, 4)
        zckpt.save(tmp_path / "c", state | {"model": (model := new_model())})
        model.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
        wanted, state = take(build("generator", 1, **options)), build("generator", 1, **options)
        with pytest.raises(zckpt.StateMismatchError, match="ZeroDivisionError"):
            zckpt.load(tmp_path / "c", state | {"model": model})
        assert take(state) == wanted

    def test_a_loop_that_sets_the_next_epoch_gets_all_of_it(self, tmp_path):
        zckpt.save(tmp_path / "c", state := build("in order", 0))
        take(state, 4)
        zckpt.save(tmp_path / "before", state)
        state["loader"].set_epoch(1)
        zckpt.save(tmp_path / "after", state)
        for name in ("before", "after"):
            zckpt.load(tmp_path / name, state := build("in order", 0))
            state["loader"].set_epoch(1)
            assert len(take(state)) == 12

    def test_skipped_batches_are_not_read(self, tmp_path):
        zckpt.save(tmp_path / "start", state := build("dataset with state", 0))
        take(state, 10)
        zckpt.save(tmp_path / "c", state)
        zckpt.load(tmp_path / "c", state := build("dataset with state", 0))
        assert (len(take(state)), state["loader"].dataset.reads) == (2, 2 * 2 + 3)

    def test_what_would_lose_samples_is_refused(self, tmp_path):
        zckpt.save(tmp_path / "start", state := build("shuffled", 0))
        take(state, 4)
        zckpt.save(tmp_path / "c", state)
        prepare = new_accelerator().prepare
        with pytest.raises(zckpt.StateMismatchError, match="batch size is 3 and was 2"):
            zckpt.load(tmp_path / "c", {"loader": prepare(DataLoader(DATA, 3, shuffle=True))})
        with pytest.raises(zckpt.CheckpointError, match="Do not prepare"):
            zckpt.save(tmp_path / "d", {"loader": prepare(DataLoader(DATA, sampler=ElasticSampler(DATA, 2, 0)))})
        del state["loader"].skip_batches
        with pytest.raises(zckpt.CheckpointError, match="this version of Accelerate's loaders has no 'skip_batches'"):
            zckpt.save(tmp_path / "d", state)

    def test_the_state_that_an_earlier_release_saved_for_a_stateful_one_loads(self, tmp_path):
        take(state := build("in order", 0, use_stateful_dataloader=True), 10)
        zckpt.save(tmp_path / "c", {"loader": zckpt.PerRank(state["loader"].state_dict())})
        zckpt.load(tmp_path / "c", {"loader": (state := build("in order", 0, use_stateful_dataloader=True))["loader"]})
        assert take(state) == [[20, 21], [22]]
