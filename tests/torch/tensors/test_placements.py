"""What a strided shard means has changed between versions of torch, so each case is checked against torch itself."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.parallel import mesh_of


def numbered(rows):
    return torch.arange(1.0, rows + 1).view(rows, 1)


def fsdp2_over_tensor_parallelism(full):
    mesh, module = mesh_of(2, 2), nn.Module()
    module.weight = nn.Parameter(distribute_tensor(full, mesh["inner"], [Shard(0)], src_data_rank=None))
    return fully_shard(module, mesh=mesh["outer"]).weight.detach()


def strided(full):
    return distribute_tensor(full, mesh_of(2), [_StridedShard(0, split_factor=2)], src_data_rank=None)


def check_both_ways(path, spread, sizes):
    """A save holds the tensors that were spread, and a load gives each rank what spreading gives it."""
    state = {str(rows): spread(numbered(rows)) for rows in sizes}
    zckpt.save(path, state)
    loaded = {str(rows): spread(torch.zeros(rows, 1)) for rows in sizes}
    zckpt.load(path, loaded)
    for name, array in zckpt.open(path).items():
        assert array[...].tolist() == numbered(int(name)).tolist()
        assert loaded[name].to_local().tolist() == state[name].to_local().tolist()
    return loaded


def test_fsdp2_over_tensor_parallelism_is_right_for_any_number_of_rows(tmp_path):
    def run(rank):
        loaded = check_both_ways(tmp_path / "c", fsdp2_over_tensor_parallelism, range(1, 14))
        # With 5 rows, `distribute_tensor` of torch 2.8 gives these placements the same shapes, and other rows.
        for rows in (5, 7, 8):
            assert loaded[str(rows)].full_tensor().tolist() == numbered(rows).tolist()

        # Before 2.10 a strided shard compares equal to a plain one.
        local, mesh = loaded["8"].to_local(), mesh_of(2, 2)
        plain = DTensor.from_local(local, mesh, [Shard(0), Shard(0)])
        both = {"plain": plain, "strided": DTensor.from_local(local, mesh, loaded["8"].placements)}
        zckpt.save(tmp_path / "both", both)
        for name, array in zckpt.open(tmp_path / "both").items():
            assert array[...].tolist() == both[name].full_tensor().tolist()

    on_ranks(4, run)


def test_a_lone_strided_shard_is_right_or_refused_where_torch_contradicts_itself(tmp_path):
    def run(rank):
        even = check_both_ways(tmp_path / "even", strided, [4, 12])
        assert even["12"].full_tensor().tolist() == numbered(12).tolist()
        if torch.__version__ >= "2.10":
            check_both_ways(tmp_path / "uneven", strided, range(1, 14))
            return
        assert strided(numbered(5)).full_tensor().tolist() != numbered(5).tolist()
        with pytest.raises(zckpt.CheckpointError, match=r"'w' is .* 5 elements in 4 pieces.*torch 2\.10"):
            zckpt.save(tmp_path / "uneven", {"w": strided(numbered(5))})

    on_ranks(2, run)
