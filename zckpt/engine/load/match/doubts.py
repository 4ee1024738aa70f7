"""Whether an object took all the tensors that were saved for it, and got all that it has.

An object's `load_state_dict` gets the saved structure, whatever its own is. It may grow to fit, as a new optimizer
does; or it may pass over what does not fit, as a wrapper around `load_state_dict(strict=False)` does. Nothing tells
the two apart beforehand. So the match notes each difference as a doubt, and the object is asked again after the load.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from zckpt.engine.load.match.findings import Doubt, Findings
from zckpt.engine.load.match.matching import Matching, Place
from zckpt.engine.load.match.saved import children
from zckpt.engine.state.adapter import SCALARS, Adapter
from zckpt.engine.state.holders import Holder
from zckpt.engine.state.wrappers import PerRank, located
from zckpt.format import classes
from zckpt.format.registry import registration_of
from zckpt.format.values import Node
from zckpt.plan.boxes import Index

Shapes = dict[str, Index]
# A mapping with this key is an optimizer's state, which has no tensors before the first step, and needs no asking.
_OPTIMIZER_KEY = "param_groups"


class Doubts:
    """The objects of one rank's state, to be asked again."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._holders: dict[str, Holder] = {}
        self._before: dict[str, Shapes] = {}

    def note(self, matcher: Matching, holder: Holder, contents: Any, node: Node, place: Place) -> None:
        """Compare what an object has handed out with what was saved for it."""
        own = dict(self._own_shapes(contents, place.name))
        self._holders[place.name], self._before[place.name] = holder, own
        if not own:
            return  # it is waiting to be given its tensors
        saved = dict(_saved_shapes(matcher, contents, node, place.name))
        for name in own | saved:
            is_padded = name in own and name in saved and name in matcher.selection.pad
            if own.get(name) != saved.get(name) and matcher.selection.takes(name) and not is_padded:
                matcher.findings.doubts.append(Doubt(place.name, name, saved.get(name)))

    def shapes_now(self, doubts: list[Doubt], *, is_loaded: bool) -> Shapes:
        """The shapes of those tensors in doubt that this rank's objects have.

        `doubts` are those of all ranks, so that all ask the same objects: a `state_dict` may be a collective.
        """
        shapes: Shapes = {}
        for name in dict.fromkeys(doubt.object_name for doubt in doubts):
            if name in self._holders and is_loaded:
                shapes.update(self._own_shapes(self._holders[name].contents_now(), name))
            else:
                shapes.update(self._before.get(name, {}))
        return {doubt.name: shapes[doubt.name] for doubt in doubts if doubt.name in shapes}

    def _own_shapes(self, value: Any, name: str) -> Iterator[tuple[str, Index]]:
        if self._adapter.is_tensor(value):
            yield name, tuple(map(int, located(value, name).shape))
            return
        items = _items(value)
        if _OPTIMIZER_KEY not in items:
            for key, item in items.items():
                yield from self._own_shapes(item, f"{name}/{key!s}")


def _saved_shapes(matcher: Matching, own: Any, node: Node, name: str) -> Iterator[tuple[str, Index]]:
    """Without those saved for objects that the object hands out: each of them has its own rules."""
    info, inside = matcher.saved.info(node), children(node)
    if isinstance(own, PerRank) or matcher.adapter.holder(own) is not None:
        return
    if info is not None:
        yield name, info.shape
    elif _OPTIMIZER_KEY not in inside:
        own_items = _items(own)
        for key, child in inside.items():
            yield from _saved_shapes(matcher, own_items.get(key), child, f"{name}/{key!s}")


def _items(value: Any) -> Mapping[Any, Any]:
    """With the keys as a saved tree has them. A record has no items: its fields must match in any case."""
    if type(value) in SCALARS or classes.kind_of(type(value)):
        return {}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return {classes.labelled(key) if _is_labelled(key) else key: item for key, item in value.items()}
    return {}


def _is_labelled(key: Any) -> bool:
    return type(key) not in SCALARS and registration_of(key) is None and classes.kind_of(type(key)) is not None


def resolve(findings: Findings, shapes: Shapes) -> None:
    """Turn the doubts that the load has left standing into tolerated differences. `shapes` are those of all ranks."""
    reported = {*findings.missing, *findings.unexpected, *findings.mismatched}
    for doubt in findings.doubts:
        now = shapes.get(doubt.name)
        if now == doubt.saved_shape or doubt.name in reported:
            continue
        if now is None:
            findings.tolerated_unexpected.append(doubt.name)
        elif doubt.saved_shape is None:
            findings.tolerated_missing.append(doubt.name)
        else:
            findings.tolerated_mismatched.append(doubt.name)
