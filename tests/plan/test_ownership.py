import itertools

import msgspec
import numpy as np
import pytest
from hypothesis import given

from tests.plan.partitions import partitions
from zckpt.errors import UsageError
from zckpt.format.layouts import MeshLayout, check_layout
from zckpt.plan.boxes import slices
from zckpt.plan.ownership import boxes_of, infer_layout, owned_boxes, whole_layout
from zckpt.plan.resplit import Target, resplit


@given(partitions())
def test_a_layout_gives_each_rank_back_what_it_holds(partition):
    layout = partition.layout()
    check_layout(layout, partition.world_size)
    for rank in range(partition.world_size):
        for boxes in (boxes_of(layout, rank), [box for box, ranks in owned_boxes(layout) if rank in ranks]):
            found = np.zeros(partition.shape, int)
            for box in boxes:
                found[slices(box)] += 1
            assert np.array_equal(found, partition.mask(rank))


def test_a_regular_mesh_takes_a_few_bytes_at_any_size():
    cells = itertools.product(range(2048), range(8))
    boxes = {((4 * row, 4 * row + 4), (col, col + 1)): [rank] for rank, (row, col) in enumerate(cells)}
    assert len(msgspec.json.encode(infer_layout((8192, 8), boxes, {}))) < 120


def test_ranks_without_rows_stay_in_the_mesh():
    layout = infer_layout((1, 5), {((0, 1), (0, 5)): [0, 3], ((1, 1), (0, 5)): [1, 2, 4, 5]}, {})
    assert layout == MeshLayout((1, 5), (((1, 1), (0, 2)), ((5, 1),)), 2, ((0, 1, 6, 1),))


@pytest.mark.parametrize(
    ("boxes", "spans", "message"),
    [
        ({((0, 2), (0, 3)): [0], ((3, 4), (0, 3)): [1]}, {}, r"element \[2, 0\] lies in a gap"),
        ({((0, 3), (0, 3)): [0], ((2, 4), (0, 3)): [1]}, {}, r"element \[2, 0\] lies in 2 regions"),
        ({}, {(0, 4): [0], (5, 12): [1]}, r"element \[1, 1\] lies in a gap"),
        ({((0, 2), (0, 3)): [0]}, {(5, 12): [1]}, r"element \[1, 2\] lies in 2 regions"),
        ({}, {(0, 0): [0]}, r"element \[0, 0\] lies in a gap"),
    ],
)
def test_gaps_and_overlaps_are_refused_by_element(boxes, spans, message):
    with pytest.raises(ValueError, match=message):
        infer_layout((4, 3), boxes, spans)


ROWS = infer_layout((10, 6), {((0, 5), (0, 6)): [0], ((5, 10), (0, 6)): [1]}, {})


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target.parse(3), [((0, 4), (0, 6)), ((4, 8), (0, 6)), ((8, 10), (0, 6))]),
        (Target.parse(2, axis=-1), [((0, 10), (0, 3)), ((0, 10), (3, 6))]),
        (Target.parse(2, axis=5), [((0, 5), (0, 6)), ((5, 10), (0, 6))]),
        (Target.parse(4, (2, 2)), [((0, 5), (0, 6)), ((5, 10), (0, 6))] * 2),
        (Target.parse(4, (2, 2), (1, 0)), [((0, 5), (0, 3)), ((5, 10), (0, 3)), ((0, 5), (3, 6)), ((5, 10), (3, 6))]),
        (Target.parse(4, (2, 2), (0, 0)), [((0, 3), (0, 6)), ((3, 5), (0, 6)), ((5, 8), (0, 6)), ((8, 10), (0, 6))]),
    ],
)
def test_resplitting_cuts_as_torch_chunk_does(target, expected):
    layout = resplit(ROWS, 2, target)
    assert [boxes_of(layout, rank) for rank in range(target.world_size)] == [[box] for box in expected]


def test_replicated_tensors_stay_replicated_unless_an_axis_is_given():
    replicated = whole_layout((4,), range(3))
    assert boxes_of(resplit(replicated, 3, Target.parse(2)), 1) == [((0, 4),)]
    assert boxes_of(resplit(replicated, 3, Target.parse(2, axis=0)), 1) == [((2, 4),)]


@pytest.mark.parametrize("arguments", [(0,), (2.0,), (4, (3, 2)), (4, (-2, -2)), (4, (2, 2), (0,)), (4, None, "0")])
def test_a_senseless_target_is_refused(arguments):
    with pytest.raises(UsageError):
        Target.parse(*arguments)
