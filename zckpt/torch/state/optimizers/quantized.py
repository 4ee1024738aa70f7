"""Moments that are tensor subclasses. Their class comes from the optimizer or the parameter, never from a name."""

from collections.abc import Hashable
from typing import Any

import torch

from zckpt.engine.load.match.matching import Matching
from zckpt.engine.load.match.saved import saved_kind
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import Node
from zckpt.torch.state.subclass_holder import CUT_BLOCKS, SubclassHolder, UnfitError, own_shard
from zckpt.torch.tensors.describe import DTYPES, is_dtensor
from zckpt.torch.tensors.subclasses import torchao
from zckpt.torch.tensors.subclasses.inner import is_subclass, local_part, with_local
from zckpt.torch.tensors.subclasses.shards import sharding_of


def as_saved(optimizer: Any, param: torch.Tensor, state: Any) -> Any:
    """A parameter's state for a save. Of uneven shards, torchao may have quantized only some."""
    if not (torchao.is_low_bit_optimizer(optimizer) and is_dtensor(param)):
        return state
    shapes = sharding_of(param).cut.local_shapes
    if len(shapes) == 1 or len({torchao.would_quantize(optimizer, shape) for shape in shapes}) == 1:
        return state
    return {key: SubclassHolder(value, by_shard=True) if is_dtensor(value) else value for key, value in state.items()}


def room_for(matcher: Matching, optimizer: Any, param: torch.Tensor, key: Hashable, old: Any, node: Node) -> Any:
    """What to load into, if the moment or the saved one is a subclass: `old`, or a new one. Raises UnfitError."""
    if header_of(node) is None:
        raise UnfitError(
            f"the state has a tensor of the subclass {type(local_part(old)).__name__}, the checkpoint "
            f"{saved_kind(node)}; load into an optimizer that has taken no step yet, which keeps it plain"
        )
    plain = matcher.saved.info(own_shard(node, sharding_of(param)))
    if plain is not None:
        return with_local(param, torch.empty(plain.shape, dtype=DTYPES[plain.dtype], device=param.device))
    if is_subclass(old):
        return old
    if torchao.is_low_bit_optimizer(optimizer):
        moment = torchao.quantized_moment(optimizer, key, local_part(param))
        if moment is None:
            raise UnfitError(CUT_BLOCKS)
        return with_local(param, moment)
    if is_subclass(param):
        like_param = torch.zeros_like(param, requires_grad=False)
        if is_subclass(like_param):
            return like_param
    raise UnfitError(
        f"the checkpoint has {saved_kind(node)}, and the optimizer has none to fill; use the optimizer that saved it, "
        "and let it make its state first, as with a step at a learning rate of 0"
    )
