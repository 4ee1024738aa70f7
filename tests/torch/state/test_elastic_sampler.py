"""An ElasticSampler's position survives other ranks, batches and workers. DistributedSampler gives the right order."""

import gc
import itertools
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.state import test_loader
from zckpt.torch import ElasticSampler

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
DATA = list(range(53))


def order(epoch, data=DATA, seed=7):
    sampler = DistributedSampler(data, 1, 0, seed=seed)
    sampler.set_epoch(epoch)
    return list(sampler)


def build(*place, data=DATA, seed=7, batch_size=2, **options):
    return StatefulDataLoader(data, batch_size, sampler=ElasticSampler(data, *place, seed=seed), **options)


def take(loader, steps=None):
    return [index for batch in itertools.islice(loader, steps) for index in batch.tolist()]


def dealt(by_rank):
    return [index for round in zip(*by_rank, strict=True) for index in round]


def test_the_order_and_the_length_are_those_of_distributed_sampler():
    for length, rank, shuffle, drop_last in itertools.product([0, 1, 8, 9], range(4), [False, True], [False, True]):
        ours, theirs = (
            cls(range(length), 4, rank, shuffle, 3, drop_last) for cls in (ElasticSampler, DistributedSampler)
        )
        ours.set_epoch(2)
        theirs.set_epoch(2)
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def allow_workers():
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method("fork", force=True)
    gc.disable()  # a loader that the collector finds waits 5 s for its persistent workers


def resume_twice(rank, folder):
    """Four ranks, then three, then two data-parallel groups of two. Each takes other batches, with other workers."""
    allow_workers()
    three = dist.new_group([0, 1, 2])
    loader = build(num_workers=2, snapshot_every_n_steps=2)
    loader.sampler.set_epoch(1)
    taken = [take(loader, 3), [], []]
    zckpt.save(folder / "four", {"loader": loader})
    if rank < 3:
        loader = build(3, rank, batch_size=3, num_workers=1)
        zckpt.load(folder / "four", {"loader": loader}, group=three, reshard=True)
        taken[1] = take(loader, 2)
        zckpt.save(folder / "three", {"loader": loader}, group=three)
    dist.barrier()
    loader = build(2, rank // 2, batch_size=4)
    zckpt.load(folder / "three", {"loader": loader}, reshard=True)
    taken[2] = take(loader)
    loader.sampler.set_epoch(loader.sampler.epoch + 1)
    taken.append(take(loader))
    take(loader, 1 + rank % 2)
    with pytest.raises(zckpt.ReplicaMismatchError, match="taken' differs"):
        zckpt.save(folder / "uneven", {"loader": loader})
    return taken


def test_no_sample_is_lost_or_repeated_on_other_ranks_but_for_padding(tmp_path):
    first, second, third, next_epoch = zip(*on_ranks(4, resume_twice, tmp_path), strict=True)
    assert third[::2] == third[1::2]
    assert dealt(first) + dealt(second[:3]) + dealt(third[::2]) == order(1) + order(1)[:1]
    assert dealt(next_epoch[::2]) == order(2) + order(2)[:1]


def test_a_resume_on_the_same_ranks_is_exact_wherever_it_was_saved(tmp_path, monkeypatch):
    kind = {"elastic distributed": lambda seed: {"sampler": ElasticSampler(test_loader.DATA, 2, 1)}}
    monkeypatch.setattr(test_loader, "KINDS", kind)
    test_loader.check_every_pause(tmp_path, "elastic distributed", "inline", [0, 1, 3, 4, 6])


def test_it_is_exact_with_persistent_workers_too(tmp_path):
    def job(rank):
        allow_workers()
        test_loader.KINDS["elastic distributed"] = lambda seed: {"sampler": ElasticSampler(test_loader.DATA, 2, 1)}
        try:
            test_loader.check_every_pause(tmp_path, "elastic distributed", "persistent", [2, 4])
        finally:
            for worker in multiprocessing.active_children():  # persistent ones would outlive the suite
                worker.kill()

    on_ranks(1, job, backend=None)


def saved_after(folder, steps, epoch=1, **options):
    loader = build(4, 0, **options)
    loader.sampler.set_epoch(epoch)
    take(loader, steps)
    zckpt.save(folder / "c", {"loader": loader}, overwrite=True)
    return folder / "c"


@pytest.mark.parametrize("place", [(4, 0), (1, 0)])
@pytest.mark.parametrize(("steps", "epoch", "is_empty"), [(7, 1, True), (7, 2, False), (None, 2, False)])
def test_at_the_end_of_an_epoch_the_loop_may_go_on_with_that_or_the_next(tmp_path, place, steps, epoch, is_empty):
    zckpt.load(saved_after(tmp_path, steps), {"loader": (loader := build(*place))})
    loader.sampler.set_epoch(epoch)
    assert take(loader) == ([] if is_empty else (order(2) * 2)[: 53 + 3 * (place[0] == 4) : place[0]])


@pytest.mark.parametrize("place", [(4, 0), (1, 0)])
def test_after_a_pass_has_ended_the_samplers_epoch_is_the_next_one(tmp_path, place):
    zckpt.load(saved_after(tmp_path, None), {"loader": (loader := build(*place))})
    zckpt.save(tmp_path / "again", {"loader": loader})
    zckpt.load(tmp_path / "again", {"loader": (loader := build(*place))})
    assert (loader.sampler.epoch, take(loader)[0]) == (2, order(2)[0])


@pytest.mark.parametrize("epoch", [None, 0, 1])
def test_it_is_not_if_the_loop_has_chosen_an_epoch_since_or_never_does(tmp_path, epoch):
    take(loader := build(1, 0))
    if epoch is not None:
        loader.sampler.set_epoch(epoch)
    zckpt.save(tmp_path / "c", {"loader": loader})
    zckpt.load(tmp_path / "c", {"loader": (loader := build(1, 0))})
    assert take(loader) == order(epoch or 0)


def test_a_position_that_was_loaded_and_not_used_is_saved_again(tmp_path):
    zckpt.load(saved_after(tmp_path, 2), {"loader": (loader := build(3, 0))})
    zckpt.save(tmp_path / "again", {"loader": loader})
    zckpt.load(tmp_path / "again", {"loader": (loader := build(1, 0))})
    assert take(loader) == order(1)[16:]


def test_the_sampler_is_put_back_when_a_module_refuses(tmp_path):
    (saved := build(1, 0)).sampler.set_epoch(1)
    take(saved, 2)
    zckpt.save(tmp_path / "c", {"loader": saved, "model": (model := torch.nn.Linear(1, 1))})
    model.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(zckpt.StateMismatchError, match="ZeroDivisionError"):
        zckpt.load(tmp_path / "c", {"loader": (loader := build(1, 0)), "model": model})
    assert take(loader) == order(0)


def test_torchdatas_own_state_has_the_position_too():
    take(saved := build(4, 3), 2)
    (loader := build(1, 0)).load_state_dict(saved.state_dict())
    assert take(loader) == order(0)[16:]
    (loader := build(1, 0, seed=1)).load_state_dict(saved.state_dict())
    with pytest.raises(zckpt.StateMismatchError, match="seed is 1 and was 7"):
        take(loader)


@pytest.mark.parametrize("place", [(4, 0), (1, 0)])
@pytest.mark.parametrize(("epoch", "message"), [(0, "that epoch goes on"), (2, "last 37 samples are left out")])
def test_a_loop_that_sets_another_epoch_is_warned(tmp_path, place, epoch, message):
    zckpt.load(saved_after(tmp_path, 2), {"loader": (loader := build(*place))})
    loader.sampler.set_epoch(epoch)
    with pytest.warns(RuntimeWarning, match=message):
        assert take(loader)[0] == (order(2)[0] if epoch else order(1)[16])


@pytest.mark.parametrize(("change", "message"), [({"seed": 1}, "seed is 1"), ({"data": DATA[1:]}, "length is 52")])
def test_another_order_is_refused_within_an_epoch_and_warned_of_between_two(tmp_path, change, message):
    with pytest.raises(zckpt.StateMismatchError, match=message):
        zckpt.load(saved_after(tmp_path, 2), {"loader": build(4, 0, **change)})
    with pytest.warns(RuntimeWarning, match=message):
        zckpt.load(saved_after(tmp_path, None), {"loader": build(4, 0, **change)})


class Counting(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def test_a_datasets_own_state_is_loaded_on_the_same_ranks_and_warned_of_on_others(tmp_path):
    path = saved_after(tmp_path, 2, data=Counting(DATA))
    zckpt.load(path, {"loader": (loader := build(4, 0, data=Counting(DATA)))})
    take(loader, 1)
    assert loader.dataset.reads == 6
    with pytest.warns(RuntimeWarning, match="has a state of its own"):
        zckpt.load(path, {"loader": build(3, 0, data=Counting(DATA))})


def test_what_has_no_position_is_refused(tmp_path, monkeypatch):
    sampler = ElasticSampler(DATA)
    for value, message in [
        (sampler, "known only to torchdata's StatefulDataLoader"),
        (DataLoader(DATA, sampler=sampler, num_workers=1), "known only to"),
        (StatefulDataLoader(DATA, batch_sampler=BatchSampler(sampler, 2, False)), "batch_sampler hides"),
        (build(num_workers=1, in_order=False), "in_order=False"),
    ]:
        with pytest.raises(zckpt.CheckpointError, match=f"'loader'.*{message}"):
            zckpt.save(tmp_path / "c", {"loader": value})
    with pytest.raises(zckpt.StateMismatchError, match="a loader with an ElasticSampler, the state has not"):
        zckpt.load(saved_after(tmp_path, 1), {"loader": StatefulDataLoader(DATA)})
    zckpt.save(tmp_path / "plain", {"loader": StatefulDataLoader(DATA)})
    with pytest.raises(zckpt.StateMismatchError, match="the saved one has not"):
        zckpt.load(tmp_path / "plain", {"loader": build()})
    with pytest.raises(zckpt.CheckpointError, match="rank is 2 and num_replicas is 2"):
        ElasticSampler(DATA, 2, 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(zckpt.CheckpointError, match="no process group yet"):
        ElasticSampler(DATA)
