import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plan.partitions import boxes_in, shapes
from zckpt.plan.boxes import slices
from zckpt.plan.reads import byte_ranges


@settings(max_examples=400)
@given(shapes, st.sampled_from([1, 4, 16]), st.sampled_from([16, 48, 256]), st.integers(16, 999), st.data())
def test_exactly_the_blocks_that_overlap_are_read(chunks, itemsize, block, window, data):
    boxes = data.draw(st.lists(boxes_in(chunks), min_size=1, max_size=3))
    size = math.prod(chunks) * itemsize
    block_of = np.arange(0, size, itemsize).reshape(chunks) // block
    needed = sorted({int(number) for box in boxes for number in np.ravel(block_of[slices(box)])})
    ranges = byte_ranges(boxes, chunks, itemsize, block, window)
    assert [at // block for start, stop in ranges for at in range(start, stop, block)] == needed
    for start, stop in ranges:
        assert start % block == 0
        assert stop % block == 0 or stop == size
        assert stop - start <= max(window, block)
