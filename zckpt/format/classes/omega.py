"""OmegaConf's containers, as plain dicts and lists in which interpolations and "???" stay text."""

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from zckpt.format.labels import derives_from

# An interpolation that only looks something up: another key, or a variable of the environment.
_LOOKUP = re.compile(r"\$\{(oc\.env:[^${}]*|[^${}:]*)\}")
_OPENING = re.compile(r"(\\*)\$\{")
_RESOLVER = re.compile(r"\$\{[^}]*:")
MISSING = "???"


def _library() -> Any:
    """It is loaded, since one of its objects exists."""
    return sys.modules["omegaconf"]


def is_config(cls: type) -> bool:
    """Whether the class is DictConfig, ListConfig or TupleConfig."""
    return derives_from(cls, "omegaconf.base", "Container")


def unresolved(config: Any) -> Any:
    """The plain containers that a config is written as."""
    return _library().OmegaConf.to_container(config, resolve=False)


def contents(config: Any) -> Any:
    """What is saved. In a part of a larger config, references to keys are resolved, since the rest is not saved.

    No resolver is called, so that a secret in the environment stays there.
    """
    own = unresolved(config)
    if config._get_parent() is None or not any("${" in text for text in texts_in(own)):
        return own
    return _with_references_resolved(own, _twin_without_resolvers(config))


def _twin_without_resolvers(config: Any) -> Any:
    """Each of its parents has a twin too. It is not looked up in those, since a copy of a part keeps its parent."""
    parent = config._get_parent()
    while parent is not None and not is_config(type(parent)):  # the node of a Union
        parent = parent._get_parent()
    if parent is not None:
        parent = _twin_without_resolvers(parent)
    plain = _map_texts(_without_resolver, unresolved(config))
    return _library().OmegaConf.create(plain, parent=parent, flags={"allow_objects": True})


def _without_resolver(text: str) -> str:
    return MISSING if _RESOLVER.search(text) else text


def _escaped(text: str) -> str:
    """What a config must hold to give this very text."""
    return _OPENING.sub(r"\1\1\\${", text)


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_texts(change, item) for item in value)
    return change(value) if isinstance(value, str) else value


def _with_references_resolved(own: Any, config: Any) -> Any:
    """`own` are the unresolved contents of `config`. What cannot be resolved stays as it is."""

    def resolved(key: Hashable) -> Any:
        item = own[key]
        if isinstance(item, dict | list | tuple):
            return _with_references_resolved(item, config[key])
        if not isinstance(item, str) or "${" not in item:
            return item
        try:
            found = config[key]
            if is_config(type(found)):
                found = _library().OmegaConf.to_container(found, resolve=True, throw_on_missing=True)
        except _library().errors.OmegaConfBaseException:
            return item
        return _map_texts(_escaped, found)

    if isinstance(own, dict):
        return {key: resolved(key) for key in own}
    return type(own)(map(resolved, range(len(own))))


def texts_in(value: Any) -> Iterator[str]:
    """The strings among the values of nested plain containers."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def calls_resolver(text: str) -> bool:
    """Whether reading this value from a config could run a function that the text names."""
    count = 1
    while count:
        text, count = _LOOKUP.subn("", text)
    return "${" in text


def schema_of(config: Any) -> type | None:
    """The dataclass behind a structured config."""
    cls: type | None = _library().OmegaConf.get_type(config)
    return None if cls in (dict, list, tuple) else cls


def is_closed(config: Any) -> bool:
    """Whether a DictConfig refuses new keys, as Hydra's and structured ones do."""
    return schema_of(config) is not None or bool(_library().OmegaConf.is_struct(config))


def is_frozen(config: Any) -> bool:
    """Whether a config must not be changed."""
    is_tuple = derives_from(type(config), "omegaconf", "TupleConfig")
    return is_tuple or bool(_library().OmegaConf.is_readonly(config))


def put(config: Any, keys: tuple[Hashable, ...], value: Any) -> None:
    """Set the entry at `keys`, whatever the flags say. A structured config checks the value's type."""
    with _opened(config, keys[:-1]) as parent:
        key = keys[-1]
        if key not in parent.keys() or not isinstance(value, dict | list):  # noqa: SIM118 - `in` skips missing values
            parent[key] = value
            return
        # Only a merge turns plain containers into the classes that a schema declares.
        parent[key] = MISSING
        parent.merge_with({key: value})


def remove(config: Any, keys: tuple[Hashable, ...]) -> None:
    """Delete the entry at `keys`, whatever the flags say."""
    with _opened(config, keys[:-1]) as parent:
        del parent[keys[-1]]


def replace_items(config: Any, items: list[Any]) -> None:
    """Give a ListConfig other items."""
    with _opened(config, ()):
        config.merge_with(items)


def copy_of(config: Any) -> Any:
    """A config with the same schema, flags and parent, which shares no entry with this one."""
    return copy.deepcopy(config)


@contextlib.contextmanager
def _opened(config: Any, keys: tuple[Hashable, ...]) -> Iterator[Any]:
    for key in keys:
        config = config[key]
    with _library().flag_override(config, ["readonly", "struct"], False):
        yield config
