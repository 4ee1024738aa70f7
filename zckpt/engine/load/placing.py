"""Where in the state the saved entries go: under their own names, under new ones, or into the state's only module."""

from collections.abc import Hashable
from typing import Any

from zckpt.engine.load.renaming import rename_for_state
from zckpt.engine.load.selection import Selection
from zckpt.engine.state.adapter import Adapter
from zckpt.format.subclass_nodes import header_of
from zckpt.format.values import Node, entries, references, tag_of, with_entries


class WholeJob:
    """Marks the holder of an object that has a model and its optimizer inside it, as a DeepSpeed engine has."""


def tree_for_state(tree: Node, state: dict[Any, Any], adapter: Adapter, selection: Selection) -> tuple[Node, list[str]]:
    """The saved tree to match the state with, and warnings. A renaming comes first, and so sees the saved names."""
    warnings: list[str] = []
    if selection.rename:
        tree, warnings = rename_for_state(tree, selection.rename, state, adapter)
    if state.keys() <= (entries(tree) or {}).keys():
        return tree, warnings
    return _into_only_module(_into_only_job(tree, state, adapter), state, adapter), warnings


def _into_only_job(tree: Node, state: dict[Any, Any], adapter: Adapter) -> Node:
    """Move a saved "model", and all else that the state does not name, to the key of the state's only engine."""
    saved = entries(tree) or {}
    jobs = [key for key, value in state.items() if isinstance(adapter.holder(value), WholeJob)]
    if "model" not in saved or "model" in state or len(jobs) != 1 or jobs[0] in saved:
        return tree
    inside = with_entries({}, [(key, node) for key, node in saved.items() if key not in state])
    return with_entries({}, [(jobs[0], inside), *((key, saved[key]) for key in state if key in saved)])


def _into_only_module(tree: Node, state: dict[Any, Any], adapter: Adapter) -> Node:
    """Move a module's entries from the top level to the module's key, if the checkpoint has nothing there.

    So it is with a file of weights, and with torchtitan's checkpoints, which have the optimizer beside them.
    """
    saved = entries(tree) or {}
    modules = _modules_in(state, adapter)
    if len(modules) != 1 or modules.keys() & saved.keys():
        return tree
    ((module, own_keys),) = modules.items()
    loose = {key: node for key, node in saved.items() if key not in state}
    moved = {key: node for key, node in loose.items() if _is_tensor(node) or key in own_keys}
    staying = {key: node for key, node in saved.items() if key not in moved}
    is_flat = not any(True for node in staying.values() for _ in references(node))
    if not moved or (own_keys.isdisjoint(moved) and not is_flat):
        return tree
    # The module's mapping is of the tree's own kind, so that it keeps the versions of the submodules.
    return with_entries({}, [(module, with_entries(tree, moved.items())), *staying.items()])


def _is_tensor(node: Node) -> bool:
    return tag_of(node) == "tensor" or header_of(node) is not None


def _modules_in(state: dict[Any, Any], adapter: Adapter) -> dict[Hashable, set[Hashable]]:
    """The state's modules that have anything to load, with the keys of their entries."""
    holders = {key: adapter.holder(value) for key, value in state.items()}
    keys = {key: set(holder.known_keys()) for key, holder in holders.items() if holder is not None}
    return {key: own for key, own in keys.items() if own}
