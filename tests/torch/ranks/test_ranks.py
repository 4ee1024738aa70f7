"""What ranks hold under one name: replicas, per-rank values, placements, and objects that hand out DTensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.exact import frozen
from tests.torch.parallel import Job, mesh_of


def test_undeclared_replicas_must_agree_unless_the_lowest_is_asked_for(tmp_path):
    def run(rank):
        odd = float(rank == 2)
        torch.manual_seed(rank)
        for name, value in {"tensor": torch.full((3,), odd), "loss": odd, "model": nn.Linear(2, 2)}.items():
            with pytest.raises(zckpt.ReplicaMismatchError, match=rf"'{name}.*rank 0.*rank [12].*PerRank.*Shard"):
                zckpt.save(tmp_path / "c", {"same": torch.ones(2), name: value})
        with pytest.raises(zckpt.ReplicaMismatchError, match="'kind'"):
            zckpt.save(tmp_path / "c", {"kind": 1.0 if rank else 1})
        assert not (tmp_path / "c").exists()
        zckpt.save(tmp_path / "c", {"w": torch.full((9,), rank), "loss": rank}, replicas="lowest")

    on_ranks(3, run)
    saved = zckpt.open(tmp_path / "c").state
    assert (saved["w"][...].tolist(), saved["loss"]) == ([0] * 9, 0)


def test_per_rank_values_return_to_their_ranks_and_follow_the_chosen_rule_on_others(tmp_path):
    def own(rank):
        return {"seen": torch.arange(rank + 1), "offset": 10 * rank}

    def run(rank):
        zckpt.save(tmp_path / "c", {"data": zckpt.PerRank(own(rank))})
        for blank in (None, {}, own(0)):
            zckpt.load(tmp_path / "c", {"data": (data := zckpt.PerRank(blank))})
            assert frozen(data.value) == frozen(own(rank))
        zckpt.load(tmp_path / "c", state := {})
        assert frozen(state["data"].value) == frozen(own(rank))

        zckpt.save(tmp_path / "m", {"m": zckpt.PerRank(nn.Linear(1, 1))})
        with pytest.raises(zckpt.StateMismatchError, match="m/bias: in the checkpoint, but not in the state"):
            zckpt.load(tmp_path / "m", {"m": zckpt.PerRank(nn.Linear(1, 1, bias=bool(rank)))})

    def load(on_reshard, value="mine"):
        data = zckpt.PerRank(value, on_reshard=on_reshard)
        return zckpt.load(tmp_path / "c", {"data": data}, reshard=True).kept, frozen(data.value)

    on_ranks(2, run)
    with pytest.raises(zckpt.WorldSizeMismatchError, match=r"'data' has one value for each of 2 ranks.*on_reshard"):
        load("refuse")
    assert load("keep") == (("data",), frozen("mine"))
    assert load(lambda saved: saved) == ((), frozen([own(0), own(1)]))
    with pytest.raises(zckpt.CheckpointError, match="ZeroDivisionError"):
        load(lambda saved: 1 / 0)
    with pytest.raises(ValueError, match="merge function cannot be put into 'data'"):
        load(max, {"model": nn.Linear(1, 1)})


def test_every_placement_is_saved_and_loaded_as_torch_distributes_it(tmp_path):
    def run(rank):
        full = torch.arange(35.0).view(7, 5)
        kinds = [Shard(0), Shard(1), Replicate()]
        cases = [(mesh_of(2, 2), pair) for pair in itertools.product(kinds, kinds)]
        cases += [(mesh_of(2, 2), [_StridedShard(0, split_factor=2), Shard(0)])]
        if torch.__version__ >= "2.10":  # before, torch reads an uneven strided shard in two ways
            cases += [(mesh_of(2, 2), [_StridedShard(1, split_factor=2), Shard(1)])]
            cases += [(mesh_of(4), [_StridedShard(0, split_factor=factor)]) for factor in (2, 3)]
        cases += [(DeviceMesh("cpu", [3, 1]), [Shard(0)]), (DeviceMesh("cpu", [2]), [Replicate()])]

        def spread(tensor):
            return {
                str(at): distribute_tensor(tensor.clone(), *case, src_data_rank=None) for at, case in enumerate(cases)
            }

        zckpt.save(tmp_path / "c", spread(full))
        for name, array in zckpt.open(tmp_path / "c").items():
            assert array[...].tolist() == full.tolist(), cases[int(name)]
        state, shifted = spread(full * 0), {str(at): str((at + 1) % len(cases)) for at in range(len(cases))}
        zckpt.load(tmp_path / "c", state, rename=shifted)
        assert frozen(state) == frozen(spread(full))

    on_ranks(4, run)


def test_what_is_not_one_whole_tensor_is_refused_by_name(tmp_path):
    def run(rank):
        ones = torch.ones(2 + rank)
        for value, cause in [
            (DTensor.from_local(torch.ones(2), mesh_of(2), [Partial()]), "'w' is a DTensor with the placement Partial"),
            (DTensor.from_local(ones, mesh_of(2), [Shard(0)], shape=(5,), stride=(1,)), "'w' is .* local shape"),
            (ones, "disagree on 'w'"),
            (zckpt.Shard(ones, shape=[6], offset=[3 * rank]), "'w'.*gap"),
            (zckpt.Shard(ones, shape=[4], offset=[rank]), "'w'.*overlap"),
            (zckpt.PerRank(zckpt.Shard(ones, shape=[5], offset=[2 * rank])), "'w/.' is a shard inside a PerRank"),
            (ZeroRedundancyOptimizer([nn.Parameter(ones)], torch.optim.SGD, overlap_with_ddp=True), "overlap_with_ddp"),
        ]:
            with pytest.raises(zckpt.CheckpointError, match=cause):
                zckpt.save(tmp_path / "c", {"w": value})

    on_ranks(2, run)
    assert list(tmp_path.iterdir()) == []


def test_casts_padding_and_float8_slivers_work_across_ranks(tmp_path):
    def run(rank):
        full = torch.linspace(-3, 3, 15).view(5, 3).to(torch.float8_e4m3fn)
        start, stop = [(0, 4), (4, 15)][rank]
        saved = zckpt.save(tmp_path / "c", {"w": zckpt.FlatShard(full.view(-1)[start:stop], shape=(5, 3), start=start)})
        assert saved.bytes_exchanged > 0
        for rows in (8, 12):  # in the second, one rank has nothing but padding
            target = distribute_tensor(torch.full((rows, 3), -1.0), mesh_of(2), [Shard(0)])
            zckpt.load(tmp_path / "c", {"w": target}, cast=True, pad=True)
            assert target.full_tensor().tolist() == full.float().tolist() + [[-1] * 3] * (rows - 5)

    on_ranks(2, run)


class AppState:
    """The wrapper that users of torch.distributed.checkpoint write."""

    def __init__(self, job):
        self.job = job

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.job.model, self.job.optim), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.job.model, self.job.optim, model_state_dict=state["model"], optim_state_dict=state["optim"])


class Raw:
    """Hands out an optimizer's own `state_dict`, which has no room for moments before the first step."""

    def __init__(self, optim):
        self.state_dict, self.load_state_dict = optim.state_dict, optim.load_state_dict


def test_wrappers_that_hand_out_dtensors_are_filled_in_place(tmp_path):
    def run(rank):
        job = Job("fsdp2", 0)
        job.step()
        zckpt.save(tmp_path / "c", {"app": AppState(job), "raw": Raw(job.optim)})
        for layout in ("fsdp2_columns", "ddp"):
            zckpt.load(tmp_path / "c", {"app": AppState(other := Job(layout, 1))})
            assert other.truth() == job.truth()
        zckpt.load(tmp_path / "c", {"app": (other := Job("zero", 1)).weights()})
        assert other.truth() == job.truth()
        with pytest.raises(zckpt.StateMismatchError, match="raw/state/0: in the checkpoint, but not in the state"):
            zckpt.load(tmp_path / "c", {"raw": Raw(job.new_optimizer())})

    on_ranks(2, run)


def test_stages_keep_their_own_rates_and_must_claim_everything_between_them(tmp_path):
    def stage(names, rate):
        model = nn.ModuleDict({name: nn.Linear(1, 1) for name in names})
        return {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=rate)}

    def run(rank):
        zckpt.save(tmp_path / "c", stage(["ab", "c"][rank], 1.0 + rank))
        zckpt.load(tmp_path / "c", state := stage(["c", "ab"][rank], 0))
        assert state["optim"].param_groups[0]["lr"] == 2.0 - rank
        with pytest.raises(zckpt.StateMismatchError, match=r"model/b\.weight: in the checkpoint"):
            zckpt.load(tmp_path / "c", stage("ac"[rank], 0))
        with pytest.raises(zckpt.StateMismatchError, match="saved with different options"):
            zckpt.load(tmp_path / "c", stage(["a", "bc"][rank], 0))
        with pytest.raises(zckpt.ReplicaMismatchError, match=r"optim/param_groups for a\.weight"):
            zckpt.save(tmp_path / "d", stage("a", 1.0 + rank))

    on_ranks(2, run)


def test_no_rank_waits_in_load_state_dict_for_one_whose_copy_failed(tmp_path):
    class Collective:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            dist.barrier()

    def run(rank):
        state = {"w": zckpt.Shard(torch.ones(4), shape=[8], offset=[4 * rank]), "other": Collective()}
        zckpt.save(tmp_path / "c", state)
        if rank:
            (tmp_path / "c/arrays/w/c.1").write_bytes(bytes(16))
        with pytest.raises(zckpt.PartialLoadError, match=r"On rank 1: .*c\.1"):
            zckpt.load(tmp_path / "c", state, verify="fast")

    on_ranks(2, run)


def test_a_background_save_compares_replicas_as_they_were_when_it_was_called(tmp_path):
    def job(rank):
        state = {f"w{at}": torch.zeros(1000) for at in range(6)}
        zckpt.save(tmp_path / "first", state)  # from now on each rank knows what it writes, and copies only that
        for name, tensor in state.items():
            tensor[7] = rank
            future = zckpt.async_save(tmp_path / name, state)
            tensor[7] = 0
            with pytest.raises(zckpt.ReplicaMismatchError, match=name):
                future.result()
        future = zckpt.async_save(tmp_path / "last", state)
        for tensor in state.values():
            tensor.fill_(rank + 1)
        future.result()

    on_ranks(2, job)
    assert not any(array[...].any() for array in zckpt.open(tmp_path / "last").values())
