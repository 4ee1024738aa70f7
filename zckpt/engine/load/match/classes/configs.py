"""The rule for OmegaConf's containers.

A DictConfig's own keys must all be saved. It gains the other saved keys, unless it is closed, as Hydra's and structured
configs are. The edits are first made on a copy, where a schema may refuse them.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from zckpt.engine.load.match.classes.keys import saved_entries
from zckpt.engine.load.match.classes.supply import Schema, Supply
from zckpt.engine.load.match.finish import Finish, Unchanged, giving
from zckpt.engine.load.match.matching import Matching, Place, Rule
from zckpt.engine.load.match.saved import ABSENT
from zckpt.format.classes import omega
from zckpt.format.values import Node, elements, entries, references

_NO_ENTRY: Any = object()


class _Edit(NamedTuple):
    """A new value for one entry. Without keys, the new items of a whole list."""

    name: str
    keys: tuple[Hashable, ...]
    old: Any
    new: Any


def match_config(matcher: Matching, target: Any, node: Node, place: Place, *, is_new: bool = False) -> Finish:
    """Load a config. It is changed in place, unless it is read-only or an object's own."""
    own, saved = omega.unresolved(target), node["value"]
    is_same_kind = (entries(saved) if isinstance(own, dict) else elements(saved)) is not None
    if not is_same_kind or any(references(saved)):
        return matcher.mismatch(target, place.name, "the saved config has tensors, or is not of the state's kind")
    schema = omega.schema_of(target)
    supply = Supply(own, Schema(schema) if schema else None)
    planner = _Planner(matcher, target, set(omega.texts_in(own)))
    planner.plan_root(own, saved, place._replace(rule=Rule.SAVED_DECIDES, supply=supply))
    if isinstance(own, tuple) and planner.edits:
        return giving(type(target)(planner.edits[0].new))
    copy = omega.copy_of(target)
    edits = [edit for edit in planner.edits if _is_accepted(matcher, copy, edit)]
    if not edits and (planner.edits or own or not matcher.selection.takes(place.name)):
        return Unchanged(target)
    stays = not (is_new or omega.is_frozen(target) or place.in_object) and matcher.changes.take(target, node)
    result = target if stays else omega.copy_of(target)

    def finish() -> Any:
        for edit in edits:
            _apply(result, edit.keys, edit.new)
        return result

    def undo() -> None:
        for edit in edits:
            _apply(result, edit.keys, edit.old)

    matcher.changes.undos.append(undo)
    return finish


class _Planner:
    """Goes over a config beside the saved one, and lists the entries to set."""

    def __init__(self, matcher: Matching, root: Any, own_texts: set[str]) -> None:
        self._matcher, self._root, self._own_texts = matcher, root, own_texts
        self.edits: list[_Edit] = []

    def plan_root(self, own: Any, node: Node, place: Place) -> None:
        """`own` is the config as plain containers."""
        if isinstance(own, dict):
            self._plan_dict(self._root, own, node, (), place)
        else:
            self._plan_value(own, node, (), place)

    def _plan_dict(
        self, config: Any, own: dict[Any, Any], node: Node, keys: tuple[Hashable, ...], place: Place
    ) -> None:
        matcher = self._matcher
        saved = saved_entries(matcher, own, node, place)
        for key in own | saved:
            child = place.child(key)
            if key in own:
                matcher.claimed.add(child.name)
            if child.name in matcher.selection.exclude:
                matcher.skip(None, child.name)
            elif key not in own and own and omega.is_closed(config):
                matcher.surplus(child)
            elif key not in saved:
                matcher.match(None, ABSENT, child)
            elif _is_group(config, own, key) and entries(saved[key]) is not None:
                self._plan_dict(config[key], own[key], saved[key], (*keys, key), child)
            else:
                self._plan_value(own.get(key, _NO_ENTRY), saved[key], (*keys, key), child)

    def _plan_value(self, old: Any, node: Node, keys: tuple[Hashable, ...], place: Place) -> None:
        matcher = self._matcher
        finish = matcher.match(None, node, place)
        if isinstance(finish, Unchanged):
            return
        new = finish()
        calls = [text for text in omega.texts_in(new) if omega.calls_resolver(text) and text not in self._own_texts]
        if calls:
            difference = f"the checkpoint has {calls[0]!r:.200}, which calls a resolver, and the state's config has not"
            matcher.mismatch(None, place.name, difference)
        else:
            self.edits.append(_Edit(place.name, keys, old, new))


def _is_group(config: Any, own: dict[Any, Any], key: Hashable) -> bool:
    """Whether an entry is a config with keys of its own. A dict that a schema declares is data, and is replaced."""
    if not isinstance(own.get(key), dict):
        return False
    return omega.schema_of(config) is None or omega.schema_of(config[key]) is not None


def _is_accepted(matcher: Matching, config: Any, edit: _Edit) -> bool:
    try:
        _apply(config, edit.keys, edit.new)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        matcher.mismatch(None, edit.name, f"the state's config refuses the saved value: {reason:.200}")
        return False
    return True


def _apply(config: Any, keys: tuple[Hashable, ...], value: Any) -> None:
    if not keys:
        omega.replace_items(config, value)
    elif value is _NO_ENTRY:
        omega.remove(config, keys)
    else:
        omega.put(config, keys, value)
