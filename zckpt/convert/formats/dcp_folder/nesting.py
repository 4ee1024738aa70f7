"""DCP flattens a state to named items. This flattens as it does, and restores what its flattening loses.

DCP opens every dict, and every list that holds a dict or a tensor at any depth. Anything else is one item. So:

| Lost | On the way back |
|---|---|
| The type of a key, which becomes text | Restored for optimizers and `MultiStepLR`; other numbers get a warning |
| An empty dict inside a list | Restored where a later element, or a scheduler's number of groups, shows the gap |
| An empty dict inside a dict | Restored for an optimizer's state, and for `CyclicLR`'s function |
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from zckpt.convert.state.contents import Stored, log, some
from zckpt.format.limits import MAX_DEPTH, MAX_TENSORS
from zckpt.format.names import name_of

#: The way to an item: text for the key of a dict, a number for a position in a list.
Steps = tuple[str | int, ...]


def flatten(state: dict[Any, Any]) -> Iterator[tuple[Steps, Any]]:
    """The items of a state, each with the way to it."""
    return ((steps, value) for steps, value in _walk(state, ()) if not _is_opened(value))


@dataclass
class Losses:
    """The names of the dicts that flattening does not keep as they are."""

    other_keys: list[str] = field(default_factory=list)
    empty_dicts: list[str] = field(default_factory=list)


def losses(state: dict[Any, Any]) -> Losses:
    """What flattening loses of a state."""
    found = Losses()
    for steps, value in _walk(state, ()):
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            found.other_keys.append(name_of(steps))
        elif isinstance(value, dict) and steps and not value:
            found.empty_dicts.append(name_of(steps))
    return found


def _walk(value: Any, steps: Steps) -> Iterator[tuple[Steps, Any]]:
    """Every container that DCP opens, and every item."""
    yield steps, value
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _walk(child, (*steps, str(key)))
    elif _is_opened(value):
        for position, child in enumerate(value):
            yield from _walk(child, (*steps, position))


def _is_opened(value: Any) -> bool:
    if type(value) is list:
        return any(isinstance(child, Stored) or _is_opened(child) for child in value)
    return isinstance(value, dict)


class _Branch(dict[str | int, Any]):
    """A container that flattening opened, as opposed to an item that is a dict."""


def nest(items: Iterable[tuple[Steps, Any]]) -> dict[Any, Any]:
    """The state that has these items. Raises ValueError if there can be none."""
    root = _Branch()
    for steps, value in items:
        _insert(root, steps, value)
    doubtful: set[Steps] = set()
    state: dict[Any, Any] = _close(root, (), doubtful)
    if doubtful:
        names = sorted(map(name_of, doubtful))
        log.warning("DCP stores every key as text. If those of %s were numbers, they no longer are.", some(names))
    return state


def _insert(root: _Branch, steps: Steps, value: Any) -> None:
    if not 0 < len(steps) < MAX_DEPTH or type(steps[0]) is not str:
        raise ValueError(f"an item has the keys {steps}")
    branch = root
    for step in steps[:-1]:
        branch = branch.setdefault(step, _Branch())
        if not isinstance(branch, _Branch):
            break
    if not isinstance(branch, _Branch) or steps[-1] in branch:
        raise ValueError(f"two items lie at {name_of(steps)!r}")
    branch[steps[-1]] = value


def _close(branch: Any, steps: Steps, doubtful: set[Steps]) -> Any:
    """The dict or list that a branch was. `doubtful` gets the dicts whose keys may have been numbers."""
    if not isinstance(branch, _Branch):
        return branch
    children: dict[Any, Any] = {key: _close(child, (*steps, key), doubtful) for key, child in branch.items()}
    if children and all(type(key) is int and 0 <= key < MAX_TENSORS for key in children):
        return [children.get(position, {}) for position in range(max(children) + 1)]
    if _is_optimizer(children):
        _restore_optimizer(children)
        doubtful.discard((*steps, "state"))
    if "last_epoch" in children:
        _restore_scheduler(children)
        doubtful.discard((*steps, "milestones"))
    if _numbers_for_keys(children):
        doubtful.add(steps)
    return children


def _is_optimizer(state: dict[Any, Any]) -> bool:
    groups = state.get("param_groups")
    return type(groups) is list and all(isinstance(one, dict) and type(one.get("params")) is list for one in groups)


def _restore_optimizer(state: dict[Any, Any]) -> None:
    """With text for keys, `load_state_dict` would give no parameter its state, and say nothing."""
    by_param = state.setdefault("state", {})  # empty before the first step, and for plain SGD
    if isinstance(by_param, dict):
        params = [param for group in state["param_groups"] for param in group["params"]]
        numbers = {str(param): param for param in params if type(param) is int}
        state["state"] = {numbers.get(key, key): value for key, value in by_param.items()}


def _restore_scheduler(state: dict[Any, Any]) -> None:
    # With text for keys, MultiStepLR would never decay.
    if numbers := _numbers_for_keys(state.get("milestones")):
        state["milestones"] = Counter({numbers[key]: count for key, count in state["milestones"].items()})
    # A function is saved as None, and a callable object, such as a `functools.partial`, as its attributes.
    functions, rates = state.get("lr_lambdas"), state.get("base_lrs")
    if type(functions) is list and type(rates) is list:
        functions.extend({} for _ in rates[len(functions) :])
    if "scale_mode" in state and "base_lrs" in state:
        state.setdefault("_scale_fn_custom", {})


def _numbers_for_keys(value: Any) -> dict[str, int | float]:
    """The number that each key of a dict is the text of; nothing unless all of them are."""
    numbers = {}
    for key in value if isinstance(value, dict) else ():
        number = _number_from(key)
        if number is None:
            return {}
        numbers[key] = number
    return numbers


def _number_from(key: Any) -> int | float | None:
    for kind in (int, float):
        try:
            if str(kind(key)) == key:
                number: int | float = kind(key)
                return number
        except (TypeError, ValueError):
            continue
    return None
