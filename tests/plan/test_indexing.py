import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, basic_indices

from zckpt.plan.boxes import chunks_touching, slices
from zckpt.plan.indexing import chunks_in, plan_gather


@st.composite
def mixed_indices(draw, shape):
    """Terms of every kind, side by side. Their arrays may fail to broadcast."""
    terms, axis, length = [], 0, draw(st.integers(0, 4))
    while axis < len(shape):
        size, width = shape[axis], 1
        kind = draw(st.sampled_from(["slice", "array", "int", "mask", "list", "new"] if size else ["slice"]))
        if kind == "slice":
            terms.append(draw(st.slices(size)))
        elif kind == "int":
            terms.append(draw(st.integers(-size, size - 1)))
        elif kind == "mask":
            width = draw(st.integers(1, len(shape) - axis))
            terms.append(draw(arrays(bool, shape[axis : axis + width], fill=st.just(False))))
        elif kind == "new":
            width = 0
            terms.append(draw(st.sampled_from([None, None, True, False])))
        else:
            form = draw(st.sampled_from([(length,), (2, 1), (2, length), ()]))
            picks = draw(arrays("int16", form, elements=st.integers(-size, size - 1), fill=st.nothing()))
            terms.append(picks if kind == "array" else picks.tolist())
        axis += width
    if draw(st.booleans()):
        at = draw(st.integers(0, len(terms)))
        whole_axis = [term for term in terms[at : at + 1] if isinstance(term, slice)]
        terms[at : at + len(whole_axis)] = [...]
    return tuple(terms)


def any_index(shape):
    return mixed_indices(shape) | basic_indices(shape, allow_newaxis=True) | mixed_indices(shape[:1])


def gathered(array, index, chunks, block):
    gather = plan_gather(index, array.shape, chunks, block)
    packed = np.full(gather.shape, -1)
    for patch in gather.patches():
        assert (packed[slices(patch.place)] == -1).all()
        packed[slices(patch.place)] = array[np.ix_(*patch.picks)]
    assert (packed >= 0).all()
    return packed, packed[gather.index]


@settings(max_examples=settings().max_examples * 5)
@given(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9), st.integers(1, 40), st.data())
def test_a_gather_gives_what_numpy_gives_and_holds_nothing_else(shape, block, data):
    array = np.arange(math.prod(shape)).reshape(shape)
    chunks = tuple(data.draw(st.integers(1, max(size, 1))) for size in shape)
    index = data.draw(any_index(shape))
    try:
        expected = array[index]
    except IndexError:
        with pytest.raises(IndexError):
            gathered(array, index, chunks, block)
        return
    packed, found = gathered(array, index, chunks, block)
    assert (type(found), found.shape, found.tolist()) == (type(expected), expected.shape, expected.tolist())
    assert packed.size == np.unique(expected).size or not expected.size


BAD = [4, -5, 2**63, 2**70, (0, 0, 0), (..., ...), 1.0, "a", [0.5], [0, 4], [True], np.ones(0), ([0, 1], [0, 1, 2])]


@pytest.mark.parametrize("index", BAD, ids=repr)
def test_a_bad_index_is_an_index_error(index):
    with pytest.raises(IndexError):
        plan_gather(index, (4, 3), (2, 3), 4)


def test_anything_with_an_index_method_is_an_integer():
    class Two:
        def __index__(self):
            return 2

    assert gathered(np.arange(4), Two(), (4,), 4)[1] == 2


def test_a_huge_shape_costs_nothing_until_patches_are_taken():
    gather = plan_gather(np.s_[::1000, ::1000], (2**26, 2**26), (2**14, 2**14), 16)
    assert [patch.box for patch in itertools.islice(gather.patches(), 2)] == [((0, 1), (0, 1)), ((0, 1), (1000, 1001))]
    assert next(chunks_in(((0, 2**50), (5, 2**50)), (1, 2))) == (0, 2)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(1, 3)), max_size=3))
def test_chunks_come_in_c_order(axes):
    box, chunks = tuple((start, start + size) for start, size, _ in axes), tuple(edge for *_, edge in axes)
    assert list(chunks_in(box, chunks)) == list(chunks_touching(box, chunks))
