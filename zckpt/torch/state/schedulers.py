"""The states of learning-rate schedulers and gradient scalers, wherever they lie in what an object hands out.

They are known by their keys, so that nested and wrapped ones are found too. A scheduler goes by the position of the
optimizer's groups, and cannot follow them by their parameters as the optimizer does.
"""

import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from zckpt.engine.load.match.matching import Matching
from zckpt.engine.load.match.saved import children
from zckpt.format.values import Node, canonical, elements, encode, entries, tag_of, with_entries
from zckpt.torch import internals

#: A mapping with one of these keys is a scheduler's state: torch's, ReduceLROnPlateau's, or timm's.
_RATE_KEYS = ("base_lrs", "min_lrs", "base_values")
#: The endings of the keys under which a scheduler has a list with an item for each group.
_PER_GROUP = ("_lrs", "_values", "_momentums", "lr_lambdas")
#: Where a scheduler saves the attributes of the callables that it was given. A `functools.partial` has none.
_CALLABLE_KEYS = ("lr_lambdas", "_scale_fn_custom")
#: Where torch's schedulers and DeepSpeed's count their steps.
_POSITION_KEYS = ("last_epoch", "last_batch_iteration")

Origins = list[set[int]] | None


def difference(matcher: Matching, contents: Any, node: Node, origins: Callable[[], list[Origins]]) -> str | None:
    """Why a scheduler or a scaler in the contents cannot take what was saved for it; None if all can.

    `origins` has an item for each optimizer that may be the scheduler's: for each of its groups, the places of the
    saved groups that its parameters were in.
    """
    for own, saved in _pairs(contents, node):
        if "_growth_tracker" in own and not saved:
            return "an enabled GradScaler in the state, a disabled one in the checkpoint; exclude it to start afresh"
        if {_position_key(own), _position_key(saved)} == set(_POSITION_KEYS):
            return "one scheduler is DeepSpeed's and the other torch's, which count differently; exclude it"
        rate_key = next((key for key in _RATE_KEYS if key in own and elements(saved.get(key)) is not None), None)
        if rate_key is None or not isinstance(own[rate_key], list | tuple):
            continue
        own_rates = [_number(rate) for rate in own[rate_key]]
        saved_rates = _items(matcher, saved[rate_key])
        have_moved = (_have_moved(matcher, own_rates, saved_rates, saved, one) for one in origins() or [None])
        if len(own_rates) != len(saved_rates) or any(have_moved):
            return (
                f"a scheduler for groups with the rates {own_rates} in the state, {saved_rates} in the checkpoint; "
                "give the optimizer its groups as they were, in the same order"
            )
    return None


def _position_key(state: Mapping[Any, Any]) -> str | None:
    return next((key for key in _POSITION_KEYS if key in state), None)


def _have_moved(
    matcher: Matching, own_rates: list[Any], saved_rates: list[Any], saved: Mapping[Hashable, Node], origins: Origins
) -> bool:
    """Whether some group would get what the scheduler saved for another, and that is not the same."""
    places = set(range(len(saved_rates)))
    if origins is None or len(origins) != len(places) or not all(drawn <= places for drawn in origins):
        # The optimizer cannot tell, but the same rates in another order can.
        return own_rates != saved_rates and sorted(map(repr, own_rates)) == sorted(map(repr, saved_rates))
    for key, node in saved.items():
        if str(key).endswith(_PER_GROUP) and len(elements(node) or ()) == len(origins):
            items = _items(matcher, node)
            if any(items[origin] != items[place] for place, drawn in enumerate(origins) for origin in drawn):
                return True
    return False


def _items(matcher: Matching, node: Node) -> list[Any]:
    """A saved list's items, in a form that compares by value."""
    items = []
    for item in elements(node) or ():
        is_number = isinstance(item, int | float) or tag_of(item) in ("tensor", "scalar", "float")
        items.append(_number(np.asarray(matcher.saved.peek(item))) if is_number else canonical(item).decode())
    return items


def _number(rate: Any) -> Any:
    if isinstance(rate, torch.Tensor | np.ndarray):
        rates = rate.flatten().tolist()
        return float(rates[0]) if len(rates) == 1 else rates
    return float(rate) if isinstance(rate, numbers.Real) else rate


def _pairs(own: Any, node: Node) -> Iterator[tuple[Mapping[Any, Any], Mapping[Hashable, Node]]]:
    """Each dict in the contents, with the entries that were saved in its place."""
    saved = entries(node)
    if isinstance(own, dict) and saved is not None:
        yield own, saved
    inside = children(node)
    for key, item in _own_containers(own):
        if key in inside:
            yield from _pairs(item, inside[key])


def with_dropped_entries(own: Any, node: Node) -> Node:
    """The node, with the empty attributes of a scheduler's callables put back: DCP saves no empty dict."""
    saved, items = entries(node), elements(node)
    before = children(node)
    after = dict(before)
    for key, item in _own_containers(own):
        if key in before:
            after[key] = with_dropped_entries(item, before[key])
        elif key in _CALLABLE_KEYS and saved is not None and _is_hollow(item):
            after[key] = encode(item)
    if all(child is before.get(key) for key, child in after.items()):
        return node
    if items is None:
        return with_entries(node, after.items())
    return list(after.values()) if type(node) is list else node | {"value": list(after.values())}


def _own_containers(own: Any) -> list[tuple[Hashable, Any]]:
    if not isinstance(own, dict | list | tuple):
        return []
    items = own.items() if isinstance(own, dict) else enumerate(own)
    return [(key, item) for key, item in items if isinstance(item, dict | list | tuple)]


def _is_hollow(value: Any) -> bool:
    return all(map(_is_hollow, value)) if isinstance(value, list) else isinstance(value, dict) and not value


def with_named_annealing(state: Any) -> Any:
    """Before torch 2.10 the state of SWALR holds a function. Give its name instead, as later versions do."""
    names = {function: name for name, function in internals.annealing_functions().items()}
    return _with_entry_replaced(state, "anneal_func", "_anneal_strategy", names)


def with_annealing_function(state: Any) -> Any:
    """The reverse of `with_named_annealing`."""
    return _with_entry_replaced(state, "_anneal_strategy", "anneal_func", internals.annealing_functions())


def _with_entry_replaced(state: Any, old_key: str, new_key: str, new_values: Mapping[Any, Any]) -> Any:
    """In a scheduler's state, and in those of the schedulers that it chains."""
    if not new_values or type(state) is not dict or state.keys().isdisjoint(("anneal_epochs", "_schedulers")):
        return state
    changed = dict(state)
    if isinstance(state.get("_schedulers"), list):
        changed["_schedulers"] = [
            _with_entry_replaced(one, old_key, new_key, new_values) for one in state["_schedulers"]
        ]
    if "anneal_epochs" in state and state.get(old_key) in new_values:
        changed[new_key] = new_values[changed.pop(old_key)]
    return changed
