"""`register_shard`, with megatron-core's real ShardedTensor."""

import re
from pathlib import Path

import pytest
import torch

import zckpt
from tests.support.ranks import on_ranks

DOCS = Path(__file__).parents[2] / "docs" / "tensor-types.md"
LAYERS = torch.arange(6 * 6 * 4.0).reshape(6, 6, 4)
EMBEDDING = torch.arange(12 * 2.0).reshape(12, 2)
NORM = torch.arange(4.0)


def recipe():
    """The code in the docs."""
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL) if "by_key" in block]
    names = {"__name__": "recipe", "zckpt": zckpt}
    exec(code, names)
    return names


def tensor_parallel(rank, size):
    """Each rank has some rows of every layer."""
    from megatron.core.dist_checkpointing import ShardedTensor

    make = ShardedTensor.from_rank_offsets
    return [
        make("layers.w", layer.chunk(size)[rank].clone(), (0, number, 6), (1, rank, size), prepend_axis_num=1)
        for number, layer in enumerate(LAYERS)
    ] + [
        make("embedding", EMBEDDING.chunk(size)[rank].clone(), (0, rank, size)),
        make("norm", NORM.clone(), replica_id=(0, rank, 0)),
    ]


def pipeline_parallel(rank):
    """Each of three ranks has two whole layers, and the first has the embedding."""
    from megatron.core.dist_checkpointing import ShardedTensor

    make = ShardedTensor.from_rank_offsets
    own = [make("layers.w", LAYERS[at].clone(), (0, at, 6), prepend_axis_num=1) for at in (2 * rank, 2 * rank + 1)]
    own.append(make("norm", NORM.clone(), replica_id=rank))
    return own if rank else [*own, make("embedding", EMBEDDING.clone())]


def register_single_tensors():
    from megatron.core.dist_checkpointing import ShardedTensor

    zckpt.register_shard(
        ShardedTensor, lambda one: zckpt.Shard(one.data, shape=one.global_shape, offset=one.global_offset)
    )


def test_sharded_tensors_saved_on_two_ranks_load_on_three(tmp_path):
    def save(rank):
        tensors = tensor_parallel(rank, 2)
        register_single_tensors()
        zckpt.save(tmp_path / "c", {"model": recipe()["by_key"](tensors), "single": tensors[-2]})
        tensors[-1].data += rank
        with pytest.raises(zckpt.ReplicaMismatchError, match="model/norm"):
            zckpt.save(tmp_path / "drifted", {"model": recipe()["by_key"](tensors)})

    def load(rank):
        for tensors in (tensor_parallel(rank, 3), pipeline_parallel(rank)):
            for one in tensors:
                one.data.zero_()
            zckpt.load(tmp_path / "c", {"model": recipe()["by_key"](tensors)}, reshard=True)
            for one in tensors:
                whole = {"layers.w": LAYERS, "embedding": EMBEDDING, "norm": NORM}[one.key]
                assert torch.equal(one.data, whole[one.global_slice()])
        register_single_tensors()
        single = tensor_parallel(rank, 3)[-2]
        single.data.zero_()
        zckpt.load(tmp_path / "c", state := {"single": single}, reshard=True)
        assert state["single"] is single
        assert torch.equal(single.data, EMBEDDING[single.global_slice()])

    on_ranks(2, save)
    assert zckpt.open(tmp_path / "c")["model/layers.w"][...].tolist() == LAYERS.tolist()
    on_ranks(3, load)
