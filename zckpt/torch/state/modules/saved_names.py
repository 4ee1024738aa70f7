"""Saved names that still show a wrapper, because they are those of `state_dict` on a wrapped model.

A component such as "module." or "_orig_mod." is taken for a wrapper's if all the saved names below some module begin
with it. Where that module really has a child of that name, the reading that matches more entries wins. Below a load
hook nothing is guessed, since the hook may expect to remove the component itself; only the model's own wrappers count.
"""

from collections import defaultdict

from zckpt.engine.load.renaming import renamed
from zckpt.format.values import Node, entries
from zckpt.torch import internals
from zckpt.torch.state.modules.entries import Entries

#: New names, or what is left of them to be read, by saved name.
Reading = dict[str, str]


def without_wrapper_names(node: Node, own: Entries) -> Node:
    """A module's saved node, with the wrappers' components taken out of its names."""
    names = [name for name in entries(node) or () if isinstance(name, str)]
    if all(name in own.values for name in names):
        return node
    readings = [_read_below("", {name: name for name in names}, own)]
    by_own_wrappers = {name: str(own.tree.clean_name(name)) for name in names}
    if all(own.tree.raw_key(clean) == name for name, clean in by_own_wrappers.items()):
        readings.append(by_own_wrappers)
    new_names = _best(readings, own)
    if all(old == new for old, new in new_names.items()):
        return node

    def rename(name: str) -> str:
        key, slash, inside = name.partition("/")  # extra state may be a mapping
        return new_names.get(name) or new_names.get(key, key) + slash + inside

    return renamed(node, rename)


def _read_below(prefix: str, rests: Reading, own: Entries) -> Reading:
    """`rests` has what follows, in each saved name, the part that leads to the module at the clean `prefix`."""
    literal = {name: prefix + rest for name, rest in rests.items()}
    if prefix.startswith(own.tree.hooked):
        return literal
    by_child: defaultdict[str, Reading] = defaultdict(dict)
    for name, rest in rests.items():
        child, dot, inner = rest.partition(".")
        if dot:
            by_child[child][name] = inner
    readings = [literal]
    for child, inside in by_child.items():
        if f"{prefix}{child}." in own.tree.by_clean:
            literal.update(_read_below(f"{prefix}{child}.", inside, own))
        if child in internals.WRAPPED_ATTRIBUTES and len(inside) == len(rests):
            readings.append(_read_below(prefix, inside, own))
    return _best(readings, own)


def _best(readings: list[Reading], own: Entries) -> Reading:
    """The first of those with the most names that the model has."""
    return max(readings, key=lambda reading: sum(name in own.values for name in reading.values()))
