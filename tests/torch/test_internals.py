"""Each test fails if torch or torchdata changes a private API that `zckpt.torch.internals` relies on."""

import contextlib
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.support.ranks import on_ranks
from tests.torch.parallel import mesh_of
from zckpt.torch import internals


def test_loaded_imports_nothing():
    assert internals.loaded("torch.nn", "Linear") == (nn.Linear,)
    assert internals.loaded("this", "Anything") == ()
    assert "this" not in sys.modules


def test_a_group_gives_its_store_and_timeout():
    def run(rank):
        group = dist.new_group(timeout=timedelta(seconds=123))
        internals.group_store(group).set(f"from {rank}", "here")
        assert internals.group_store(group).get(f"from {1 - rank}") == b"here"
        assert internals.group_timeout(group) == timedelta(seconds=123)

    on_ranks(2, run)


def test_the_local_tensor_is_the_dtensors_own_memory_and_has_arrived():
    def run(rank):
        local = torch.ones(2)
        assert internals.local_tensor(DTensor.from_local(local, mesh_of(2), [Shard(0)])).data_ptr() == local.data_ptr()
        pending = DTensor.from_local(all_reduce(local, "sum", mesh_of(2)), mesh_of(2), [Replicate()])
        found = internals.local_tensor(pending)
        assert (type(found), found.tolist()) == (torch.Tensor, [2, 2])

    on_ranks(2, run)


def test_only_a_strided_shard_has_a_split_factor():
    placements = [_StridedShard(0, split_factor=3), Shard(0), Replicate()]
    assert list(map(internals.split_factor, placements)) == [3, None, None]


def test_a_modules_own_members_are_found_under_every_name():
    norm = nn.BatchNorm1d(1)
    assert internals.children(nn.ModuleDict({"a": norm, "b": norm, "c": None})) == [("a", norm), ("b", norm)]
    assert internals.parameters(norm)["weight"] is norm.weight
    assert internals.buffers(norm)["running_mean"] is norm.running_mean
    modules = [norm, nn.SyncBatchNorm(1), nn.InstanceNorm1d(1), nn.LayerNorm(1)]
    assert list(map(internals.is_norm, modules)) == [True, True, True, False]


def test_versions_travel_with_a_state_dict():
    model, seen = nn.Sequential(nn.BatchNorm1d(1)), []
    state = model.state_dict()
    assert internals.module_versions(state) == {"": {"version": 1}, "0": {"version": 2}}
    internals.set_module_versions(state, {"0": {"version": 7}})
    model[0].register_load_state_dict_pre_hook(lambda module, state, prefix, own, *rest: seen.append(own))
    model.load_state_dict(state)
    assert seen == [{"version": 7}]


def test_wrappers_are_known_with_their_effect_on_keys():
    def run(rank):
        def fsdp1(module):
            return FullyShardedDataParallel(module, device_id=torch.device("cpu"))

        wrappers = [nn.parallel.DistributedDataParallel, nn.DataParallel, checkpoint_wrapper, fsdp1]
        for wrap in [*wrappers, lambda module: torch.compile(module, backend="eager")]:
            wrapper = wrap(inner := nn.Linear(2, 2, bias=False))
            attribute, is_shown = internals.wrapped_child(wrapper)
            assert internals.children(wrapper) == [(attribute, inner)]
            assert list(wrapper.state_dict()) == [f"{attribute}.weight" if is_shown else "weight"]
            assert internals.is_fsdp1(wrapper) == (wrap is fsdp1)
            assert internals.wrapped_child(inner) is None

    on_ranks(2, run)


def test_a_modules_hooks_and_overrides_are_noticed_but_not_the_idle_ones():
    class Override(nn.Module):
        def _load_from_state_dict(self, *args):
            pass

    def run(rank):
        before, after = nn.Identity(), nn.Identity()
        before.register_load_state_dict_pre_hook(print)
        after.register_load_state_dict_post_hook(print)
        assert all(map(internals.customizes_loading, [before, after, Override(), nn.InstanceNorm1d(1)]))
        sharded = fully_shard(nn.Linear(2, 2), mesh=mesh_of(1))
        assert not any(map(internals.customizes_loading, [nn.BatchNorm1d(1), checkpoint_wrapper(before), sharded]))

    on_ranks(1, run)


def test_an_optimizers_hooks_and_overrides_are_noticed():
    plain, before, after, patched = (torch.optim.Adam([nn.Parameter(torch.ones(1))]) for _ in range(4))
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    patched.state_dict = dict
    assert list(map(internals.customizes_optimizer_state, [plain, before, after, patched])) == [False, True, True, True]


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_flat_members_say_where_each_parameter_lies(use_orig_params):
    def run(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        full = {(layer, name): param.detach().clone() for layer in model for name, param in layer.named_parameters()}
        wrapper = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        [(flat, members)] = internals.flat_members(wrapper)
        for one in members:
            expected = full[one.module, one.attribute]
            local = flat[one.offset : one.offset + one.length].tolist()
            assert (one.shape, local) == (
                expected.shape,
                expected.view(-1)[one.start : one.start + one.length].tolist(),
            )
            assert one.param.tolist() == local if use_orig_params else one.param is None
        assert internals.flat_ties(wrapper) == [((model[0], "weight"), (model[1], "weight"))]
        with FullyShardedDataParallel.state_dict_type(wrapper, StateDictType.SHARDED_STATE_DICT):
            assert internals.is_sharded_tensor(wrapper.state_dict()["0.weight"])
        assert not internals.is_sharded_tensor(flat)
        return sum(one.length for one in members)

    assert sum(on_ranks(2, run)) == 15


@pytest.mark.filterwarnings("ignore")
def test_a_loader_tells_what_it_will_start_from():
    loader = StatefulDataLoader(range(4))
    assert internals.pending_loader_state(loader) == {}
    next(iter(loader))
    assert internals.pending_loader_state(loader) is None
    loader.load_state_dict(state := loader.state_dict())
    assert internals.pending_loader_state(loader) == state
    internals.around_next_iterator(loader, pytest.fail)
    internals.reset_loader(loader)
    assert list(map(int, loader)) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore")
def test_only_the_next_iterator_is_made_in_the_context_and_a_finished_one_leaves_a_whole_epoch():
    loader = StatefulDataLoader(range(4), sampler=StatefulDistributedSampler(range(4), 1, 0))
    epoch, entered = list(loader), []
    loader.load_state_dict(loader.state_dict())
    internals.around_next_iterator(loader, lambda: contextlib.nullcontext(entered.append(1)))
    assert (list(loader), list(loader), entered) == (epoch, epoch, [1])
