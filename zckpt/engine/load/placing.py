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
    return _into_only_module(tree, state, adapter), warnings


def _into_only_module(tree: Node, state: dict[Any, Any], adapter: Adapter) -> Node:
    """Move a module's entries from the top level to the module's key, if the checkpoint has nothing there.

    So it is with a file of weights, and with torchtitan's checkpoints, which have the optimizer beside them.
    """
    saved = entries(tree) or {}
    if saved.keys() >= state.keys():
        return tree
    modules = _modules_in(state, adapter)
    if len(modules) != 1 or modules.keys() & saved.keys():
        return tree
    ((module, own_keys),) = modules.items()
    loose = {key: node for key, node in saved.items() if key not in state}
    moved = {key: node for key, node in loose.items() if tag_of(node) == "tensor" or key in own_keys}
    staying = {key: node for key, node in saved.items() if key not in moved}
    is_flat = not any(True for node in staying.values() for _ in references(node))
    if not moved or (own_keys.isdisjoint(moved) and not is_flat):
        return tree
    # The module's mapping is of the tree's own kind, so that it keeps the versions of the submodules.
    return with_entries({}, [(module, with_entries(tree, moved.items())), *staying.items()])


def _modules_in(state: dict[Any, Any], adapter: Adapter) -> dict[Hashable, set[Hashable]]:
    """The state's modules that have anything to load, with the keys of their entries."""
    holders = {key: adapter.holder(value) for key, value in state.items()}
    keys = {key: set(holder.known_keys()) for key, holder in holders.items() if holder is not None}
    return {key: own for key, own in keys.items() if own}
