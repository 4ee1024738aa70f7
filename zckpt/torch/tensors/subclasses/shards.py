"""The inner tensors of a sharded wrapper, as pieces of the inner tensors that the whole one would have.

Each rank decides alone whether they are such pieces, and all must agree. So the rules look at the shards of all ranks,
which follow from the mesh.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from zckpt.engine.state.wrappers import FlatShard, Shard
from zckpt.errors import UnsupportedValueError
from zckpt.plan.boxes import Box, Index, as_span, shape_of, slices, volume, whole
from zckpt.torch.tensors.describe import is_dtensor
from zckpt.torch.tensors.placements import LocalBox, local_boxes, local_shape, split_axes
from zckpt.torch.tensors.subclasses import torchao
from zckpt.torch.tensors.subclasses.inner import inner_tensors, local_part


class Cut:
    """The distinct shards of a tensor, on all ranks. Many tensors have the same, so each answer is worked out once."""

    def __init__(self, shards: Iterable[Sequence[LocalBox]]) -> None:
        by_label = {label_of(shard): shard for shard in shards}
        self.labels = set(by_label)
        self.local_shapes = {local_shape(shard) for shard in by_label.values()}
        self._boxes = [box for shard in by_label.values() for box, _ in shard]
        self.has_empty_shard = not all(map(volume, self._boxes))
        #: For each axis, the largest block size that no shard cuts through.
        self.steps = [math.gcd(*itertools.chain(*spans)) for spans in zip(*self._boxes, strict=True)]

    @functools.cached_property
    def flat_step(self) -> int | None:
        """The same for runs in C order. None unless each shard is one run."""
        shape = tuple(max(stop for _, stop in spans) for spans in zip(*self._boxes, strict=True))
        spans = [span for span in (as_span(box, shape) for box in self._boxes) if span is not None]
        if len(spans) != len(self._boxes) or len(spans) != len(self.labels):
            return None
        return math.gcd(*itertools.chain(*spans))


class Sharding(NamedTuple):
    """How a tensor of `shape` is cut, and the boxes that this rank has of it."""

    shape: Index
    cut: Cut
    own: list[LocalBox]

    @property
    def is_whole(self) -> bool:
        """Whether each rank has all of the tensor."""
        return len(self.cut.labels) == 1


def label_of(shard: Sequence[LocalBox]) -> str:
    """A shard's key in a checkpoint: "0-32,0-64" for the first 32 rows of a matrix with 64 columns."""
    axes = zip(*(box for box, _ in shard), strict=True)
    return ",".join("+".join(f"{start}-{stop}" for start, stop in dict.fromkeys(spans)) for spans in axes)


def sharding_of(tensor: Any) -> Sharding:
    """That of a DTensor, or of any other tensor, which is one shard."""
    shape = tuple(tensor.shape)
    if not is_dtensor(tensor):
        return Sharding(shape, _cut(shape, (), ()), [LocalBox(whole(shape), whole(shape))])
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise UnsupportedValueError("this rank is not in its mesh. Leave it out of this rank's state.")
    try:
        own = local_boxes(shape, mesh.shape, coordinate, placements)
    except ValueError as error:
        raise UnsupportedValueError(f"it is a DTensor with {error}. Redistribute it to Shard or Replicate.") from None
    actual = tuple(local_part(tensor).shape)
    if actual != local_shape(own) and (math.prod(actual) or math.prod(local_shape(own))):
        raise UnsupportedValueError(
            f"it is a DTensor whose local shape is {list(actual)} where its placements give {list(local_shape(own))}. "
            "Wrap its local tensor in zckpt.PerRank."
        )
    return Sharding(shape, _cut(shape, tuple(mesh.shape), placements), own)


@functools.lru_cache(maxsize=256)
def _cut(shape: Index, mesh: Index, placements: tuple[Any, ...]) -> Cut:
    positions = [[0] if axis is None else range(size) for size, axis in zip(mesh, split_axes(placements), strict=True)]
    return Cut(local_boxes(shape, mesh, coordinate, placements) for coordinate in itertools.product(*positions))


def as_pieces(wrapper: Any, sharding: Sharding) -> dict[str, Any] | None:
    """Each inner tensor, with where it lies in the whole tensor's. None if that cannot be said of all."""
    scheme = torchao.scheme_of(wrapper)
    rules = scheme.rules if scheme else {}
    pieces = {}
    for name, inner in inner_tensors(wrapper).items():
        piece = _piece(inner, rules.get(name), sharding)
        if piece is None and not sharding.is_whole:
            return None
        pieces[name] = inner if piece is None else piece
    return pieces


def _piece(inner: torch.Tensor, rule: torchao.Rule | None, sharding: Sharding) -> Any:
    if rule is None or is_dtensor(inner) or sharding.cut.has_empty_shard or not sharding.shape:
        return None
    if isinstance(rule, torchao.Runs):
        return _piece_of_runs(inner.detach(), rule.length, sharding)
    if isinstance(rule, torchao.Blocks):
        block = _block_size(tuple(inner.shape), rule, sharding)
        return None if block is None else _piece_of_blocks(inner.detach(), block, sharding)
    return inner


def _piece_of_runs(inner: torch.Tensor, length: int, sharding: Sharding) -> Any:
    """The stored tensor is flat, unless rows are whole runs. Then it has rows, so that columns can be sharded too."""
    shape, local = sharding.shape, local_shape(sharding.own)
    if inner.numel() * length != math.prod(local) or not inner.is_contiguous():
        return None
    if shape[-1] % length == 0:
        if sharding.cut.steps[-1] % length:
            return None
        return _piece_of_blocks(inner.view(*local[:-1], -1), (*[1] * len(local[:-1]), length), sharding)
    if sharding.is_whole:
        return inner.view(-1)
    step, span = sharding.cut.flat_step, as_span(sharding.own[0].box, shape)
    if step is None or span is None or step % length:
        return None
    return FlatShard(inner.view(-1), shape=[math.prod(shape) // length], start=span[0] // length)


def _block_size(inner: Index, rule: torchao.Blocks, sharding: Sharding) -> Index | None:
    """For the axes that the inner tensor has, which are the first. None if the ranks may not all find the same."""
    local = local_shape(sharding.own)
    if len(inner) > len(local) or not all(inner) or local[len(inner) :] != sharding.shape[len(inner) :]:
        return None
    block = []
    for axis, size in enumerate(inner):
        edge, rest = divmod(local[axis], size)
        if rest or sharding.cut.steps[axis] % edge:
            return None
        # A shard of a single row cannot tell whether the others have a scale for each row, or one for all of theirs.
        lengths = {shape[axis] for shape in sharding.cut.local_shapes}
        may_span_shard = edge > 1 or (1 in lengths and not rule.is_per_row)
        if may_span_shard and len(lengths) > 1:
            return None
        block.append(edge)
    return tuple(block)


def _piece_of_blocks(inner: torch.Tensor, block: Index, sharding: Sharding) -> Any:
    def in_blocks(box: Box) -> Box:
        return tuple((start // edge, stop // edge) for (start, stop), edge in zip(box, block, strict=False))

    if sharding.is_whole:
        return inner
    parts = [inner[slices(in_blocks(place))] for _, place in sharding.own]
    offsets = [[start for start, _ in in_blocks(box)] for box, _ in sharding.own]
    return Shard(parts, shape=shape_of(in_blocks(whole(sharding.shape))), offset=offsets)
