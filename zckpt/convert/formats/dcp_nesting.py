"""DCP flattens a state to named items. This flattens as it does, and restores what its flattening loses."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from zckpt.convert.state.contents import Stored, log, some
from zckpt.format.limits import MAX_DEPTH, MAX_TENSORS
from zckpt.format.names import name_of

#: Text for the key of a dict, a number for a position in a list.
Steps = tuple[str | int, ...]


def flatten(value: Any, keys: Steps = ()) -> Iterator[tuple[Steps, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, (*keys, str(key)))
    elif type(value) is list and _is_opened(value):
        for at, item in enumerate(value):
            yield from flatten(item, (*keys, at))
    else:
        yield keys, value


def _is_opened(items: list[Any]) -> bool:
    return any(isinstance(one, dict | Stored) or (type(one) is list and _is_opened(one)) for one in items)


class _Branch(dict[Any, Any]):
    """A container that flattening opened, as opposed to an item that is a dict."""


def nest(items: Iterable[tuple[Steps, Any]]) -> dict[Any, Any]:
    root = _Branch()
    for keys, value in items:
        if not 0 < len(keys) < MAX_DEPTH or type(keys[0]) is not str:
            raise ValueError(f"an item has the keys {keys}")
        here = root
        for key in keys[:-1]:
            here = here.setdefault(key, _Branch()) if type(here) is _Branch else here
        if type(here) is not _Branch or keys[-1] in here:
            raise ValueError(f"two items lie at {name_of(keys)!r}")
        here[keys[-1]] = value
    doubtful: list[str] = []
    state: dict[Any, Any] = _finish(root, (), doubtful)
    if doubtful:
        log.warning("DCP stores every key as text. If those of %s were numbers, they no longer are.", some(doubtful))
    return state


def _finish(branch: Any, keys: Steps, doubtful: list[str]) -> Any:
    if type(branch) is not _Branch:
        return branch
    found = {key: _finish(child, (*keys, key), doubtful) for key, child in branch.items()}
    if found and all(type(key) is int and 0 <= key < MAX_TENSORS for key in found):
        # Only a dict without items leaves no trace.
        return [found.get(at, {}) for at in range(max(found) + 1)]
    for key in _restore_numbers(found):
        if (name := name_of((*keys, key))) in doubtful:
            doubtful.remove(name)
    if _has_number_keys(found):
        doubtful.append(name_of(keys))
    return found


def _restore_numbers(found: dict[Any, Any]) -> list[str]:
    """Mend the state of optimizers and schedulers. Returns the entries whose keys are now known to be right."""
    groups = found.get("param_groups")
    if type(groups) is list and all(isinstance(one, dict) and type(one.get("params")) is list for one in groups):
        state = found.setdefault("state", {})
        numbers = {str(one): one for group in groups for one in group["params"] if type(one) is int}
        if isinstance(state, dict):
            found["state"] = {numbers.get(key, key): value for key, value in state.items()}
        return ["state"]
    # With text for keys, MultiStepLR would never decay.
    if "last_epoch" in found and _has_number_keys(milestones := found.get("milestones")):
        found["milestones"] = Counter({int(key): count for key, count in dict(milestones or {}).items()})
        return ["milestones"]
    return []


def _has_number_keys(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(type(key) is str and key.isdecimal() for key in value)
