"""The rule for tensor subclasses: the checkpoint must have the same class, settings and inner tensors.

The inner tensors mean something only together. So all of them are filled or none, and `include`, `exclude`, `cast` and
`pad` do not reach inside.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from zckpt.engine.load.match.findings import some
from zckpt.engine.load.match.finish import Finish, giving
from zckpt.engine.load.match.matching import Matching, MatchingHolder, Place
from zckpt.engine.load.match.saved import saved_kind
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import UnsupportedValueError
from zckpt.format import values
from zckpt.format.subclass_nodes import BY_SHARD, CLASS, CONTEXT, HEADER, SHAPE, VARIANTS, header_of
from zckpt.format.values import Node, canonical, entries
from zckpt.torch.tensors.subclasses import torchao
from zckpt.torch.tensors.subclasses.context import context_of
from zckpt.torch.tensors.subclasses.inner import is_wrapper, local_part
from zckpt.torch.tensors.subclasses.shards import Sharding, as_pieces, label_of, sharding_of

_SAME_LAYOUT = "load it with the sharding that saved it, or exclude it"
_SAME_SETTINGS = "quantize it as it was when it was saved, or exclude it"
CUT_BLOCKS = f"its inner tensors cannot be cut along the present shards without changing its values; {_SAME_LAYOUT}"


class UnfitError(Exception):
    """What was saved does not fit a tensor. The message is the difference, and never leaves the match as an error."""


class Inner(NamedTuple):
    """A plain tensor to fill, and the saved one that fits it."""

    tensor: Tensor
    node: Node
    name: str


class SubclassHolder(MatchingHolder):
    """A wrapper of other tensors, or a DTensor of one."""

    def __init__(self, tensor: Any, *, by_shard: bool = False) -> None:
        """`by_shard` is for a DTensor that is a wrapper on some ranks and plain on others. All of them must pass it."""
        super().__init__(tensor)
        self._by_shard = by_shard

    def objects(self) -> list[Any]:
        return []

    def contents(self) -> Any:
        local, sharding = local_part(self.owner), sharding_of(self.owner)
        contents = None if self._by_shard else _contents(local, sharding)
        if contents is not None:
            return contents
        shard = _contents(local, sharding_of(local)) if is_wrapper(local) else local
        return {HEADER: {SHAPE: list(sharding.shape), BY_SHARD: True}, label_of(sharding.own): shard}

    def restore(self, contents: Any) -> None:
        raise UnsupportedValueError("A tensor subclass cannot take a merged value. Use on_reshard='keep' for it.")

    def match(self, matcher: Matching, node: Node, place: Place) -> Finish:
        if not matcher.selection.takes(place.name):
            return matcher.skip(None, place.name)
        try:
            fill(matcher, pair(matcher, self.owner, node, place.name), is_new=False)
        except UnfitError as difference:
            return matcher.mismatch(None, place.name, str(difference))
        return giving(None)


def _contents(wrapper: Any, sharding: Sharding) -> dict[str, Any] | None:
    """None unless the inner tensors are pieces of whole ones."""
    pieces = as_pieces(wrapper, sharding)
    if pieces is None:
        return None
    header: dict[str, Any] = {CLASS: type(wrapper).__name__, SHAPE: list(sharding.shape), CONTEXT: context_of(wrapper)}
    varying = _varying_name(wrapper)
    if varying and not sharding.is_whole and not pieces[varying].is_meta:
        # No rank knows whether the others have its value. With the value as the key, equal ones merge in the save.
        variant = "x" + pieces[varying].detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes().hex()
        header[VARIANTS] = {label_of(sharding.own): variant}
        pieces[varying] = {variant: pieces[varying]}
    return {HEADER: header, **pieces}


def _varying_name(wrapper: Any) -> str | None:
    scheme = torchao.scheme_of(wrapper)
    return scheme.varying if scheme else None


def pair(matcher: Matching, tensor: Any, node: Node, name: str) -> list[Inner]:
    """Pair the inner tensors with the saved ones. Raises UnfitError unless all of them fit."""
    try:
        local, sharding = local_part(tensor), sharding_of(tensor)
        shard = own_shard(node, sharding)
        if shard is None:
            return _pair_wrapper(matcher, local, sharding, node, name)
        name = f"{name}/{label_of(sharding.own)}"
        if is_wrapper(local):
            return _pair_wrapper(matcher, local, sharding_of(local), shard, name)
        return [_pair_plain(matcher, local, shard, name)]
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"Cannot load {name!r}: {error}") from error


def fill(matcher: Matching, pairs: list[Inner], *, is_new: bool) -> None:
    """Plan to fill what `pair` has found."""
    for tensor, node, name in pairs:
        matcher.claimed.add(name)
        matcher.targets.fill(tensor, node, name, pad=False, is_new=is_new)


def own_shard(node: Node, sharding: Sharding) -> Node:
    """This rank's part of a tensor that was saved shard by shard; None if it was not. Raises UnfitError."""
    header = header_of(node)
    if header is None:
        return None
    if header.get(SHAPE) != list(sharding.shape):
        raise UnfitError(f"the shape {list(sharding.shape)} in the state, {header.get(SHAPE)} in the checkpoint")
    if not header.get(BY_SHARD):
        return None
    return _of_own_shard(_without_header(node), sharding)


def _of_own_shard(shards: dict[Hashable, Node], sharding: Sharding) -> Node:
    """Raises UnfitError unless there is an entry for the shard of every rank."""
    if not sharding.cut.labels <= shards.keys():
        saved = some(map(str, shards))
        raise UnfitError(f"each of its shards {saved} was quantized or packed by itself; {_SAME_LAYOUT}")
    return shards[label_of(sharding.own)]


def _pair_wrapper(matcher: Matching, wrapper: Any, sharding: Sharding, node: Node, name: str) -> list[Inner]:
    header, own_class = header_of(node), type(wrapper).__name__
    if header is None or header.get(CLASS) != own_class:
        remedy = _SAME_SETTINGS if header else "load it while it is still plain and quantize it then, or exclude it"
        raise UnfitError(
            f"the state has a tensor of the subclass {own_class}, the checkpoint {saved_kind(node)}; {remedy}"
        )
    pieces = as_pieces(wrapper, sharding)
    if pieces is None:
        raise UnfitError(CUT_BLOCKS)
    _require_same_context(values.encode(context_of(wrapper)), header.get(CONTEXT))
    saved = _without_header(node)
    if saved.keys() != pieces.keys():
        listed = f"{some(pieces)} in the state, {some(map(str, saved))} in the checkpoint"
        raise UnfitError(f"the inner tensors {listed}; {_SAME_SETTINGS}")
    varying = _varying_name(wrapper)
    if varying and VARIANTS in header:
        saved[varying] = _own_variant(entries(saved[varying]) or {}, header[VARIANTS], sharding)
    return [_pair_plain(matcher, piece, saved[key], f"{name}/{key}") for key, piece in pieces.items()]


def _own_variant(variants: dict[Hashable, Node], by_shard: Node, sharding: Sharding) -> Node:
    """If all shards had the same value, it serves any layout."""
    if len(variants) == 1:
        return next(iter(variants.values()))
    return variants.get(str(_of_own_shard(entries(by_shard) or {}, sharding)))


def _require_same_context(own: Node, saved: Node) -> None:
    own_settings, saved_settings = entries(own) or {}, entries(saved) or {}
    for key in own_settings | saved_settings:
        one, other = canonical(own_settings.get(key)).decode(), canonical(saved_settings.get(key)).decode()
        if one != other:
            raise UnfitError(f"its {key} is {one:.300} in the state, {other:.300} in the checkpoint; {_SAME_SETTINGS}")


def _pair_plain(matcher: Matching, value: Any, node: Node, name: str) -> Inner:
    info = matcher.saved.info(node)
    if info is None or not matcher.adapter.is_tensor(value):
        raise UnfitError(f"{name!r} is a {type(value).__name__} in the state, {saved_kind(node)} in the checkpoint")
    tensor = matcher.targets.describe(value, name)
    if (tensor.dtype, tensor.shape) != (info.dtype, info.shape):
        own, other = f"{tensor.dtype}{list(tensor.shape)}", f"{info.dtype}{list(info.shape)}"
        raise UnfitError(f"{name!r} is {own} in the state, {other} in the checkpoint; {_SAME_SETTINGS}")
    return Inner(tensor, node, name)


def _without_header(node: Node) -> dict[Hashable, Node]:
    return {key: child for key, child in (entries(node) or {}).items() if key != HEADER}
