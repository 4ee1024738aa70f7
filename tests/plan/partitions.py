"""Hypothesis strategies for the ways in which ranks may divide a tensor."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from zckpt.plan.boxes import slices, span_boxes, whole
from zckpt.plan.grid import ChunkSizes
from zckpt.plan.ownership import infer_layout

shapes = st.lists(st.integers(1, 12), min_size=0, max_size=3).map(tuple)
chunk_sizes = st.sampled_from([ChunkSizes(), ChunkSizes(256, 128, 16), ChunkSizes(32, 32, 4)])


@dataclass
class Partition:
    shape: tuple
    world_size: int
    boxes: dict
    spans: dict

    def layout(self):
        return infer_layout(self.shape, self.boxes, self.spans)

    def mask(self, rank):
        """The elements that a rank holds."""
        held = np.zeros(self.shape, bool)
        for box, ranks in self.boxes.items():
            held[slices(box)] |= rank in ranks
        for span, ranks in self.spans.items():
            for box in span_boxes(span, self.shape):
                held[slices(box)] |= rank in ranks
        return held


def _intervals(draw, size):
    cuts = draw(st.sets(st.integers(0, size), max_size=4))
    return list(itertools.pairwise(sorted(cuts | {0, size})))


def _halved(draw, box, depth):
    axes = [axis for axis, (start, stop) in enumerate(box) if stop - start > 1]
    if not depth or not axes or not draw(st.integers(0, 4)):
        return [box]
    axis = draw(st.sampled_from(axes))
    start, stop = box[axis]
    cut = draw(st.integers(start + 1, stop - 1))
    halves = [(*box[:axis], side, *box[axis + 1 :]) for side in ((start, cut), (cut, stop))]
    return [piece for half in halves for piece in _halved(draw, half, depth - 1)]


@st.composite
def partitions(draw, world_sizes=range(1, 7), shape=None):
    """Grids, nested halves or flat ranges; a region has any number of owners, and a rank any number of regions."""
    shape = draw(shapes) if shape is None else shape
    world_size = draw(st.sampled_from(world_sizes))
    kind = draw(st.sampled_from(["grid", "halves", "flat"]))
    if kind == "grid":
        regions = list(itertools.product(*(_intervals(draw, size) for size in shape)))
    else:
        regions = _halved(draw, whole(shape), 3) if kind == "halves" else _intervals(draw, math.prod(shape))
    owners = st.sets(st.integers(0, world_size - 1), min_size=1, max_size=draw(st.integers(1, 3))).map(sorted)
    owned = {region: draw(owners) for region in regions}
    return Partition(shape, world_size, *(({}, owned) if kind == "flat" else (owned, {})))


@st.composite
def boxes_in(draw, shape):
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple((start, draw(st.integers(start + 1, size))) for start, size in zip(starts, shape, strict=True))
