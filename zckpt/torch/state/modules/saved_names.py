"""Saved names that still show a wrapper, because they are those of `state_dict` on a wrapped model."""

from collections import defaultdict

from zckpt.engine.load.renaming import renamed
from zckpt.format.values import Node, entries
from zckpt.torch import internals
from zckpt.torch.state.modules.tree import ModuleTree


def without_wrapper_names(node: Node, tree: ModuleTree) -> Node:
    """A module's saved node, with "module.", "_orig_mod." and the like taken out of its names.

    A component is a wrapper's if all the names below a module begin with it, and the module has no such child. If the
    names are exactly those of this model's own wrappers, that settles it even where it has a child called "module".
    Below a load hook only the second test applies, since the hook may expect to remove the component itself.
    """
    names = [name for name in entries(node) or () if isinstance(name, str)]
    if not any(f"{wrapper}." in name for name in names for wrapper in internals.WRAPPED_ATTRIBUTES):
        return node
    new_names: dict[str, str] = {}
    _strip({name: name for name in names}, "", tree, new_names)
    by_own_wrappers = {name: str(tree.clean_name(name)) for name in names}
    if all(tree.raw_key(clean) == name for name, clean in by_own_wrappers.items()):
        new_names = max(by_own_wrappers, new_names, key=lambda found: _known_count(found, tree))
    if all(old == new for old, new in new_names.items()):
        return node

    def rename(name: str) -> str:
        key, slash, inside = name.partition("/")  # extra state may be a mapping
        return new_names.get(name) or new_names.get(key, key) + slash + inside

    return renamed(node, rename)


def _known_count(new_names: dict[str, str], tree: ModuleTree) -> int:
    return sum(name[: name.rfind(".") + 1] in tree.by_clean for name in new_names.values())


def _strip(rests: dict[str, str], prefix: str, tree: ModuleTree, result: dict[str, str]) -> None:
    """`rests` has, by saved name, what follows the part that leads to the module at the clean `prefix`."""
    by_child: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, rest in rests.items():
        result[name] = prefix + rest
        child, dot, inner = rest.partition(".")
        if dot:
            by_child[child][name] = inner
    if prefix.startswith(tree.hooked):
        return
    for child, inside in by_child.items():
        if f"{prefix}{child}." in tree.by_clean:
            _strip(inside, f"{prefix}{child}.", tree, result)
        elif child in internals.WRAPPED_ATTRIBUTES and len(inside) == len(rests):
            _strip(inside, prefix, tree, result)
