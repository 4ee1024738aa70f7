"""The part of a state that the option `subtree` names.

A name leads through nested keys, and may end in the prefix of flat keys: "model/encoder" turns the entry
"encoder.weight" of "model" into "weight".
"""

from collections import OrderedDict
from typing import Any

from zckpt.convert.state.contents import log, some
from zckpt.errors import UsageError


def select(state: dict[Any, Any], subtree: str) -> dict[Any, Any]:
    """What lies below a name, without that prefix. Raises UsageError if nothing does."""
    container: object = state
    rest = subtree.strip("/")
    while True:
        children = _children(container)
        if found := _named(children, rest):
            taken, result = found
            _warn_of_namesakes(children.keys() - taken, rest)
            return result if rest in children else _with_module_versions(result, container, rest)
        # A key may hold slashes itself, so the longest one that fits is the next step.
        key = max((key for key in children if rest.startswith(f"{key}/")), key=len, default=None)
        if key is None:
            choices = f"In its place are {some(children, 10)}" if children else "Nothing lies that deep"
            raise UsageError(f"The source has no subtree {subtree!r}. {choices}; pass a name that it has.")
        container = children[key]
        rest = rest.removeprefix(f"{key}/")


def _children(container: object) -> dict[str, Any]:
    if isinstance(container, dict):
        return {str(key): value for key, value in container.items()}
    if isinstance(container, list | tuple):
        return {str(position): value for position, value in enumerate(container)}
    return {}


def _named(children: dict[str, Any], name: str) -> tuple[list[str], dict[Any, Any]] | None:
    """The keys that a name stands for, and the state that they make. None if it stands for none."""
    if name in children:
        child = children[name]
        return [name], child if isinstance(child, dict) else {name: child}
    for prefix in (f"{name}/", f"{name}."):
        if keys := [key for key in children if key.startswith(prefix)]:
            return keys, {key.removeprefix(prefix): children[key] for key in keys}
    return None


def _warn_of_namesakes(other_keys: set[str], name: str) -> None:
    if namesakes := sorted(key for key in other_keys if key.startswith((f"{name}/", f"{name}."))):
        log.warning("These lie beside the subtree %r, not inside it, and are left out: %s.", name, some(namesakes))


def _with_module_versions(part: dict[Any, Any], whole: object, name: str) -> dict[Any, Any]:
    """A module's `state_dict` has a version for each submodule, by which `load_state_dict` reads its entries."""
    versions = getattr(whole, "_metadata", None)
    if not isinstance(versions, dict):
        return part
    kept: OrderedDict[str, Any] = OrderedDict()
    for module, version in _children(versions).items():
        if module == name:
            kept[""] = version
        elif module.startswith(f"{name}."):
            kept[module.removeprefix(f"{name}.")] = version
    result = OrderedDict(part)
    vars(result)["_metadata"] = kept
    return result
