import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plan.partitions import boxes_in, shapes
from zckpt.plan.boxes import padded_chunk_box, shape_of, slices, whole
from zckpt.plan.reads import byte_ranges, plan_stretches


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


@settings(max_examples=200)
@given(shapes, st.sampled_from([16, 48]), st.integers(16, 200), st.data())
def test_the_stretches_fill_each_box_from_the_bytes_that_they_name(shape, block, window, data):
    chunks = tuple(data.draw(st.integers(1, size)) for size in shape)
    boxes = data.draw(st.lists(boxes_in(shape), min_size=1, max_size=3))
    tensor = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
    padded = np.zeros([size + edge for size, edge in zip(shape, chunks, strict=True)], np.int32)
    padded[slices(whole(shape))] = tensor
    targets = [np.zeros(shape_of(box), np.int32) for box in boxes]
    for index, start, stop, overlaps in plan_stretches(boxes, shape, chunks, 4, block, window):
        stored = padded[slices(padded_chunk_box(index, chunks))].ravel()
        read = np.zeros_like(stored)
        read[start // 4 : stop // 4] = stored[start // 4 : stop // 4]
        for one in overlaps:
            targets[one.number][slices(one.place)] += read.reshape(chunks)[slices(one.wanted)]
            run = stored[one.start // 4 : one.stop // 4]
            assert one.is_run == np.array_equal(run, stored.reshape(chunks)[slices(one.wanted)].ravel())
    for box, target in zip(boxes, targets, strict=True):
        np.testing.assert_array_equal(target, tensor[slices(box)])
