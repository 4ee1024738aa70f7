"""Match an optimizer's groups with the saved ones by the names of their parameters, not by their position."""

from collections.abc import Collection
from typing import Any

import msgspec

from zckpt.engine.binder import Binder, Finish
from zckpt.format.names import Keys, name_of
from zckpt.format.values import Node


def match_groups(
    binder: Binder, current: list[dict[str, Any]], saved: list[Node], keys: Keys, left_out: Collection[str], hint: str
) -> tuple[Finish, set[str]]:
    """The options of each current group, and the names that the saved optimizer knows."""
    options = [{key: value for key, value in group.items() if key not in ("params", "param_names")} for group in saved]
    group_of = {name: at for at, group in enumerate(saved) for name in group.get("params", ())}
    own = {name for group in current for name in group["params"]}
    for name in group_of:
        if name not in own and binder.selection.takes(full := name_of((*keys, "state", name))):
            binder.findings.unexpected.append(full)
    finishes: list[tuple[Finish, dict[str, Any]]] = []
    for at, group in enumerate(current):
        own_keys = (*keys, "param_groups", at)
        old = {key: value for key, value in group.items() if key != "params"}
        absent = [name for name in group["params"] if name not in group_of and name not in left_out]
        binder.findings.missing += [name_of((*keys, "state", name)) + hint for name in absent]
        places = list(dict.fromkeys(group_of[name] for name in group["params"] if name in group_of))
        if not group["params"] and at < len(saved):
            places = [at]
        if not places:
            finishes.append((dict, old))
        elif len({_as_text(options[place]) for place in places}) > 1 and binder.selection.takes(name_of(own_keys)):
            examples = [next(name for name in group["params"] if group_of.get(name) == place) for place in places]
            text = f"one group holds {examples}, which were saved with different options; group them as they were"
            finishes.append((binder.mismatch(old, name_of(own_keys), text), {}))
        else:
            loaded = binder.bind(old, options[places[0]], own_keys, "free")
            # An option that a newer optimizer has added keeps its current value.
            defaults = {key: value for key, value in old.items() if key not in ("initial_lr", *options[places[0]])}
            finishes.append((loaded, defaults))
    return lambda: [finish() | rest for finish, rest in finishes], set(group_of)


def _as_text(options: Node) -> bytes:
    return msgspec.json.encode(options, order="sorted")
