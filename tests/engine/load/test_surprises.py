"""Loads that would succeed with other values than the user meant: each is right, refused, or warned of. No torch."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import zckpt
from tests.engine.load import test_matching
from tests.engine.load.test_matching import Box, net

load = test_matching.load
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

VIEWS = {
    "transposed": lambda base: {"a": base, "b": base.T},
    "a slice": lambda base: {"a": base, "b": base[1:3]},
    "reversed": lambda base: {"a": base[::-1], "b": base[:1]},
    "another dtype": lambda base: {"a": base, "b": base.view("u1")},
    "windows": lambda base: {"a": as_strided(base, (3, 4), (base.itemsize,) * 2)},
    "shards": lambda base: {"a": zckpt.Shard([base[:2], base[1:3]], shape=(4, 4), offset=[(0, 0), (2, 0)])},
}


def arrays(state):
    return {name: np.concatenate(one.local) if isinstance(one, zckpt.Shard) else one for name, one in state.items()}


@pytest.mark.parametrize("kind", VIEWS)
def test_overlapping_targets_take_values_that_agree_and_refuse_others(load, kind):
    random = np.random.default_rng(0)
    agreeing = arrays(VIEWS[kind](random.random((4, 4))))
    conflicting = {name: (random.random(one.shape) * 200).astype(one.dtype) for name, one in agreeing.items()}
    state = VIEWS[kind](base := np.zeros((4, 4)))
    with pytest.raises(zckpt.StateMismatchError, match="shares memory with"):
        load(conflicting, state)
    assert not base.any()
    load(agreeing, state)
    assert repr(arrays(state)) == repr(agreeing)


@pytest.mark.parametrize("columns", [2, 100])
def test_interleaved_targets_that_share_nothing_are_loaded(load, columns):
    saved, base = np.arange(3.0 * columns).reshape(3, columns), np.zeros((3, columns))
    load(dict(enumerate(saved.T)), dict(enumerate(base.T)))
    assert base.tolist() == saved.tolist()


@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0), (0, 1, 2)])
def test_a_new_array_has_the_saved_order_in_memory(load, order):
    saved = np.arange(24.0).reshape(2, 3, 4).transpose(order)
    load({"w": saved}, state := {})
    assert (state["w"].strides, state["w"].tolist()) == (saved.strides, saved.tolist())


class Foreign:
    """Another library's tensor."""


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (np.ones(2), Foreign()),
        ([np.ones(2)], [Foreign()]),
        ({"w": np.ones(2)}, Foreign()),
        ({"w": np.ones(2)}, {"w": Foreign(), "new": Foreign()}),
        ({"w": np.ones(2)}, {"other": Foreign()}),
    ],
)
def test_an_unknown_object_is_not_replaced_by_tensors(load, saved, own):
    before = repr(state := {"params": own})
    with pytest.raises(zckpt.StateMismatchError, match="params"):
        load({"params": saved}, state)
    load({"params": saved}, state, strict=False, include="params")
    assert repr(state) == before


def test_an_unknown_object_is_replaced_by_a_plain_value_and_inside_an_object_with_a_warning(load):
    load({"run": {"config": 1, "w": np.ones(1)}}, state := {"run": {"config": Foreign()}})
    assert repr(state) == repr({"run": {"config": 1, "w": np.ones(1)}})
    with pytest.warns(RuntimeWarning, match="'box/w' holds a .*Foreign"):
        load({"box": Box(w=np.ones(1))}, {"box": Box(w=Foreign())})


def averaged():
    return {"model": net(1), "ema": {f"module.{name}": value for name, value in net(2).items()} | {"count": 5}}


@pytest.mark.parametrize(
    "rename", [{"ema/module": "model"}, {"ema/module.": "model/"}, lambda name: name.replace("ema/module.", "model/")]
)
def test_a_renamed_entry_takes_the_place_of_the_one_that_it_lands_on(load, rename):
    load(averaged(), state := {"model": net(0)}, rename=rename)
    assert repr(state) == repr({"model": net(2)})


@pytest.mark.parametrize(
    ("rename", "warning"),
    [
        ({"emma/module": "model"}, r"keys \['emma/module'\], which match no saved name"),
        ({"ema/module": "modle"}, "to 'modle.body.w', which the state does not have"),
        ({"ema/module.head": "model/head"}, "only some of the saved 'model'.*'model/body.w'"),
        (str, "changes no saved name"),
    ],
)
def test_a_rename_that_leaves_the_old_entries_in_place_warns(load, rename, warning):
    with pytest.warns(RuntimeWarning, match=warning):
        assert len(load(averaged(), {"model": net(0)}, rename=rename).warnings) == 1
