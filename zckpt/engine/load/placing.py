"""Where in the state the saved entries go: under their own names, under new ones, or into the state's only module."""

from collections.abc import Hashable
from typing import Any

from zckpt.engine.load.renaming import rename_for_state
from zckpt.engine.load.selection import Selection
from zckpt.engine.state.adapter import Adapter
from zckpt.format.values import Node, entries, references, tag_of, with_entries


def tree_for_state(tree: Node, state: dict[Any, Any], adapter: Adapter, selection: Selection) -> tuple[Node, list[str]]:
    """The saved tree to match the state with, and warnings. A renaming comes first, and so sees the saved names."""
    warnings: list[str] = []
    if selection.rename:
        tree, warnings = rename_for_state(tree, selection.rename, state, adapter)
    saved = entries(tree) or {}
    if _is_flat(saved) and saved.keys().isdisjoint(state):
        modules = [key for key, value in state.items() if _is_module(value, adapter)]
        if len(modules) == 1:
            tree = with_entries({}, [(modules[0], tree)])
    return tree, warnings


def _is_flat(saved: dict[Hashable, Node]) -> bool:
    """Whether it looks like a module's `state_dict`: tensors, and no containers of them but for extra state."""
    nested = [key for key, node in saved.items() if tag_of(node) != "tensor" and any(references(node))]
    has_tensors = any(tag_of(node) == "tensor" for node in saved.values())
    return has_tensors and all(str(key).endswith("_extra_state") for key in nested)


def _is_module(value: Any, adapter: Adapter) -> bool:
    holder = adapter.holder(value)
    return holder is not None and any(True for _ in holder.known_keys())
