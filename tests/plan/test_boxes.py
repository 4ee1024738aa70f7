import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.plan.partitions import boxes_in, partitions, shapes
from zckpt.plan.boxes import as_span, cover_fault, slabs, slices, span_boxes, volume


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def elements(boxes, shape):
    return [int(element) for box in boxes for element in numbered(shape)[slices(box)].ravel()]


@given(shapes, st.data())
def test_a_span_becomes_a_few_consecutive_boxes(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    boxes = span_boxes((start, stop), shape)
    assert elements(boxes, shape) == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)
    assert all(as_span(box, shape) for box in boxes)


@given(shapes, st.integers(1, 200))
def test_slabs_are_bounded_and_in_order(shape, limit):
    boxes = list(slabs(shape, limit))
    assert elements(boxes, shape) == list(range(math.prod(shape)))
    assert max(map(volume, boxes)) <= limit


@given(partitions(), st.data())
def test_cover_fault_agrees_with_counting_each_element(partition, data):
    shape = partition.shape
    boxes = [*partition.boxes, *(box for span in partition.spans for box in span_boxes(span, shape))]
    assert cover_fault(boxes, shape) is None
    boxes = boxes[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_in(shape), max_size=2))
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[slices(box)] += 1
    wrong = [(index, counts[index]) for index in np.ndindex(shape) if counts[index] != 1]
    assert cover_fault(boxes, shape) == (wrong[0] if wrong else None)
