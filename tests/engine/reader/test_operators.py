"""A lazy array in an expression, against the numpy array that was saved."""

import operator
import pickle
from unittest import mock

import dask.array as da
import numpy as np
import pytest

import zckpt
from tests.engine.samples import assert_same_bits, flip, save_on_threads
from zckpt.format.dtypes import UNPACKED, numpy_dtype
from zckpt.storage.local.storage import LocalStorage

ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
BINARY = [getattr(operator, f"__{name}__") for name in ARITHMETIC + COMPARISONS] + [divmod, np.maximum]
UNARY = [operator.neg, operator.pos, abs, operator.invert, np.isnan, np.sum, bool, int, float, complex, operator.index]
ARRAYS = {name: np.array([[1, 2], [4, 0]], "float32").astype(numpy_dtype(name)) for name in UNPACKED}
ARRAYS |= {f"scalar {name}": ARRAYS[name][1, 0, ...].copy() for name in ("bool", "int64", "bfloat16", "complex64")}
ARRAYS |= {"row": np.array([2, 1]), "one": np.array([2]), "empty": np.zeros((0, 2)), "nan": np.array([np.nan, 2])}


@pytest.fixture(scope="module")
def ckpt(tmp_path_factory):
    path = tmp_path_factory.mktemp("operators") / "c"
    zckpt.save(path, ARRAYS, packed=True)
    return zckpt.open(path)


def assert_same_outcome(function, lazy_operands, operands):
    try:
        expected = function(*operands)
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            function(*lazy_operands)
        return
    found = function(*lazy_operands)
    assert type(found) is type(expected), (function, lazy_operands)
    assert_same_bits(found, expected)


@pytest.mark.filterwarnings("ignore")  # numpy's own, about zeros and casts
@pytest.mark.parametrize("name", ARRAYS)
def test_operators_give_what_numpy_gives(ckpt, name):
    lazy, array = ckpt[name], ARRAYS[name]
    for function in UNARY:
        assert_same_outcome(function, [lazy], [array])
    for function in BINARY:
        assert_same_outcome(function, [lazy, ckpt["row"]], [array, ARRAYS["row"]])
        for other in (2, np.float32(0.5), [3, 1]):
            assert_same_outcome(function, [lazy, other], [array, other])
            assert_same_outcome(function, [other, lazy], [other, array])
    for value in (2, 3, np.nan, None, [4, 7], [[0, 2], [0, 0]]):
        assert_same_outcome(operator.contains, [lazy, value], [array, value])


def test_a_lazy_array_serves_as_an_index_and_in_a_format(ckpt):
    assert "abcde"[ckpt["scalar int64"]] == "e"
    assert np.arange(10, 15)[ckpt["row"]].tolist() == [12, 11]
    assert ckpt["int8"][ckpt["int8"] > 1].tolist() == [2, 4]
    assert f"{ckpt['scalar int64']:03d} {ckpt['row']}" == "004 <zckpt.LazyArray 'row' int64[2]>"


@pytest.mark.parametrize("name", ARITHMETIC)
def test_no_operator_pretends_to_write(ckpt, name):
    with pytest.raises(TypeError, match="read-only"):
        getattr(operator, f"__i{name}__")(ckpt["int64"], ARRAYS["int64"])


def test_no_ufunc_pretends_to_write_but_an_array_may_take_the_result(ckpt):
    lazy = ckpt["int64"]
    for write in (lambda: np.add(lazy, 1, out=lazy), lambda: np.add.at(lazy, 0, 1), lambda: np.copyto(lazy, 0)):
        with pytest.raises(TypeError):
            write()
    total = view = np.ones((2, 2), "int64")
    total += lazy
    assert_same_bits(view, ARRAYS["int64"] + 1)


def test_nothing_is_read_to_hash_to_refuse_a_conversion_or_to_build_a_dask_graph(ckpt):
    lazy = ckpt["float32"]
    with mock.patch.object(LocalStorage, "open", side_effect=AssertionError):
        assert {lazy: 1, ckpt["float32"]: 2}[lazy] == 1
        assert [lazy] == [lazy]
        with pytest.raises(ValueError, match="ambiguous"):
            bool(lazy)
        with pytest.raises(TypeError):
            float(lazy)
        graphs = [lazy - da.ones((2, 2)), da.ones((2, 2)) - lazy, lazy < da.ones((2, 2))]
    for graph, expected in zip(graphs, [lazy[...] - 1, 1 - lazy[...], lazy[...] < 1], strict=True):
        assert np.array_equal(graph.compute(scheduler="sync"), expected)


def test_damage_is_an_error_and_never_an_inequality(tmp_path):
    zckpt.save(tmp_path / "c", {"t": np.zeros(4)})
    flip(tmp_path / "c/arrays/t/c.0")
    lazy = zckpt.open(tmp_path / "c")["t"]
    for compare in (lambda: lazy == 0, lambda: np.zeros(4) != lazy, lambda: 0 in lazy):
        with pytest.raises(zckpt.CorruptCheckpointError):
            compare()


def test_per_rank_sequences_compare_by_their_items(tmp_path):
    states = [{"seen": zckpt.PerRank(rank), "other": zckpt.PerRank(rank * 2)} for rank in range(3)]
    state = zckpt.open(save_on_threads(tmp_path / "c", states)).state
    seen = state["seen"]
    assert seen == [0, 1, 2] == seen == (0, 1, 2)
    assert all(seen != other for other in ([0, 1], [0, 1, 3], state["other"], b"\0\1\2", 3))
    assert state == zckpt.open(tmp_path / "c").state == pickle.loads(pickle.dumps(state))
    assert seen in {seen}
