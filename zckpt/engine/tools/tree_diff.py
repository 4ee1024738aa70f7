"""Go down the trees of two checkpoints side by side: note the values that differ, and pair up the tensors.

| Both nodes are | What happens |
|---|---|
| Tensors | They are paired, for `diff.py` to compare. If they have rank copies, so are those of each rank |
| Per-rank values | Each rank's values are compared |
| Objects of one type | What they hold is compared |
| Mappings | Entries are compared by key. The mappings' types, order and `class` labels do not count |
| Equally long sequences of one type that hold more than scalars | Items are compared by position |
| Anything else | They are equal as a whole, with their types, or are one difference |
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zckpt.engine.reader.display import key_text
from zckpt.engine.saved.state import SavedState, why_unreadable
from zckpt.engine.tools.distance import Distance
from zckpt.format.manifest import Manifest
from zckpt.format.names import parents
from zckpt.format.ranks import RankList
from zckpt.format.values import MAPPINGS, TAG, Decoder, Node, canonical, elements, entries, tag_of, with_entries

Section = Literal["step", "metadata", "state"]
Kind = Literal["only_in_a", "only_in_b", "value", "ranks", "shape", "dtype", "elements"]

# Stands for the node that one side lacks. None would be a saved None.
_ABSENT = object()


@dataclass(frozen=True)
class Difference:
    """One thing that differs between the checkpoints A and B."""

    section: Section
    name: str
    kind: Kind
    #: The node on each side; None on the side that lacks it.
    a: Node
    b: Node
    #: For tensors of one shape whose elements differ.
    distance: Distance | None = None
    #: The norm of B - A over that of A, for tensors whose elements were compared; only if it was asked for.
    relative_change: float | None = None


class TensorPair(NamedTuple):
    """The names, in A and in B, of two tensors that stand in the same place."""

    a: str
    b: str


@dataclass
class TreeDiff:
    """What the trees alone tell."""

    differences: list[Difference] = field(default_factory=list)
    #: By the name under which a difference between the two is reported.
    tensor_pairs: dict[str, TensorPair] = field(default_factory=dict)
    #: By the same names, the tensors of the states that each pair is about. For rank copies, those that they are of.
    subjects: dict[str, TensorPair] = field(default_factory=dict)
    #: The names of all tensors and values in either state, equal or not.
    names: set[str] = field(default_factory=set)

    def only(self, chosen: Collection[str]) -> "TreeDiff":
        """What concerns some of `names`. That includes a difference in something that holds one of them."""
        names = set(chosen)
        with_holders = names.union(*map(parents, names))
        differences = [one for one in self.differences if one.section == "state" and one.name in with_holders]
        subjects = {name: subject for name, subject in self.subjects.items() if not names.isdisjoint(subject)}
        return TreeDiff(differences, {name: self.tensor_pairs[name] for name in subjects}, subjects, names)


def diff_trees(a: SavedState, b: SavedState) -> TreeDiff:
    """Compare the steps, the metadata and the states. No chunk is read."""
    found = TreeDiff()
    _Walk(a, b, "step", found).compare("step", a.manifest.step, b.manifest.step)
    _Walk(a, b, "metadata", found).compare(None, _metadata(a, b), _metadata(b, a))
    state = _Walk(a, b, "state", found)
    state.compare(None, a.manifest.state, b.manifest.state)
    state.add_unreached_tensors()
    found.names.update(a.manifest.state_tensors(), b.manifest.state_tensors())
    return found


def _metadata(source: SavedState, other: SavedState) -> Node:
    """Beside safetensors, without the key by which that format names the library that wrote it."""
    metadata = source.manifest.metadata
    if {source.format, other.format}.isdisjoint({"safetensors", "hf"}):
        return metadata
    return with_entries(metadata, [item for item in (entries(metadata) or {}).items() if item[0] != "format"])


def tensor_node(name: str) -> Node:
    """The node that refers to a tensor."""
    return {TAG: "tensor", "name": name}


class _Walk:
    """Compares one section, and adds to `found`. A `name` of None stands for the section's root."""

    def __init__(self, a: SavedState, b: SavedState, section: Section, found: TreeDiff) -> None:
        self._a = a
        self._b = b
        self._section = section
        self._found = found

    def compare(self, name: str | None, a: Node, b: Node) -> None:
        """Apply the table at the top of this file to two nodes."""
        if a is _ABSENT and b is _ABSENT:
            return
        tags = {tag_of(a), tag_of(b)}
        if a is _ABSENT:
            self._note(name, "only_in_b", None, b)
        elif b is _ABSENT:
            self._note(name, "only_in_a", a, None)
        elif why_unreadable(a) or why_unreadable(b):  # nothing shows them to be equal
            self._note(name, "value", a, b)
        elif tags == {"tensor"}:
            self._pair(a["name"], b["name"])
        elif tags == {"per_rank"}:
            self._compare_per_rank(name, a, b)
        elif tags == {"object"} and a["type"] == b["type"] and not _is_scalar(a["value"]):
            self.compare(name, a["value"], b["value"])
        elif _is_mapping(a) and _is_mapping(b):
            self._compare_mappings(name, a, b)
        elif _are_nested_sequences(a, b):
            self._compare_sequences(name, a, b)
        elif canonical(a) != canonical(b):
            self._note(name, "value", a, b)
        else:
            self._add_name(name)

    def _add_name(self, name: str | None) -> None:
        if self._section == "state" and name is not None:
            self._found.names.add(name)

    def _note(self, name: str | None, kind: Kind, a: Node, b: Node) -> None:
        self._add_name(name)
        self._found.differences.append(Difference(self._section, name or "", kind, a, b))

    def _pair(self, name_a: str, name_b: str) -> None:
        name = name_a if name_a == name_b else f"{name_a} vs {name_b}"
        self._found.tensor_pairs[name] = self._found.subjects[name] = TensorPair(name_a, name_b)
        self._found.names.update((name_a, name_b))
        if name_a in self._a.manifest.rank_copies or name_b in self._b.manifest.rank_copies:
            self._pair_rank_copies(name, TensorPair(name_a, name_b))

    def _pair_rank_copies(self, name: str, ordinary: TensorPair) -> None:
        """Pair what each rank held, once for ranks that held the same. A rank without a copy has the ordinary one."""
        copies_a = self._a.manifest.rank_copies.get(ordinary.a)
        copies_b = self._b.manifest.rank_copies.get(ordinary.b)
        if copies_a and copies_b and copies_a.world_size != copies_b.world_size:
            self._note(name, "ranks", {"world_size": copies_a.world_size}, {"world_size": copies_b.world_size})
        common_ranks = min(copies.world_size for copies in (copies_a, copies_b) if copies)
        held_a = _tensor_by_rank(self._a.manifest, ordinary.a)
        held_b = _tensor_by_rank(self._b.manifest, ordinary.b)
        seen = {ordinary}
        for rank in sorted(held_a.keys() | held_b.keys()):
            pair = TensorPair(held_a.get(rank, ordinary.a), held_b.get(rank, ordinary.b))
            if rank < common_ranks and pair not in seen:
                seen.add(pair)
                self._found.tensor_pairs[f"{name} on rank {rank}"] = pair
                self._found.subjects[f"{name} on rank {rank}"] = ordinary

    def _compare_per_rank(self, name: str | None, a: Node, b: Node) -> None:
        if a["world_size"] != b["world_size"]:
            self._note(name, "ranks", a, b)
        # The world size is a mere claim, and may be a million.
        ranks = {*self._a.ranks_with_values(), *self._b.ranks_with_values()}
        for rank in sorted(ranks):
            if rank < min(a["world_size"], b["world_size"]):
                value_a = self._a.rank_values(rank, a["name"]).get(a["name"], _ABSENT)
                value_b = self._b.rank_values(rank, b["name"]).get(b["name"], _ABSENT)
                self.compare(_below(name, rank), value_a, value_b)

    def _compare_mappings(self, name: str | None, a: Node, b: Node) -> None:
        entries_a = _exact_entries(a)
        entries_b = _exact_entries(b)
        for exact_key, entry in (entries_a | entries_b).items():
            missing = _Entry(entry.key, _ABSENT)
            value_a = entries_a.get(exact_key, missing).value
            value_b = entries_b.get(exact_key, missing).value
            self.compare(_below(name, Decoder().key(entry.key, 0)), value_a, value_b)

    def _compare_sequences(self, name: str | None, a: Node, b: Node) -> None:
        for position, (item_a, item_b) in enumerate(zip(elements(a) or [], elements(b) or [], strict=True)):
            self.compare(_below(name, position), item_a, item_b)

    def add_unreached_tensors(self) -> None:
        """Account for the tensors that the walk did not pair: those inside values that differ, and any in no tree."""
        tensors_a = self._a.manifest.state_tensors()
        tensors_b = self._b.manifest.state_tensors()
        paired = {name for pair in self._found.tensor_pairs.values() for name in pair}
        reported = {one.name for one in self._found.differences if one.section == self._section}
        for name in tensors_a | tensors_b:
            if name in paired:
                continue
            if name in tensors_a and name in tensors_b:
                self._pair(name, name)
            elif not reported.isdisjoint([name, *parents(name)]):
                continue  # a difference that holds it is reported already
            elif name in tensors_a:
                self._note(name, "only_in_a", tensor_node(name), None)
            else:
                self._note(name, "only_in_b", None, tensor_node(name))


def _tensor_by_rank(manifest: Manifest, name: str) -> dict[int, str]:
    """The saved tensor that each rank held under a name; nothing if the name has no rank copies."""
    found: dict[int, str] = {}
    if name in manifest.rank_copies:
        for held in manifest.rank_copies[name].held:
            for rank in RankList(held.ranks):
                found.setdefault(rank, held.tensor)
    return found


class _Entry(NamedTuple):
    key: Node
    value: Node


def _exact_entries(mapping: Node) -> dict[bytes, _Entry]:
    """A mapping's entries by their encoded keys. `entries` would take the keys 1, 1.0 and True for one."""
    pairs = mapping["value"] if TAG in mapping else mapping.items()
    return {canonical(key): _Entry(key, value) for key, value in pairs}


def _below(name: str | None, key: object) -> str:
    return key_text(key) if name is None else f"{name}/{key_text(key)}"


def _is_mapping(node: Node) -> bool:
    return type(node) is dict and (TAG not in node or node[TAG] in MAPPINGS)


def _is_scalar(node: Node) -> bool:
    return entries(node) is None and elements(node) is None and tag_of(node) not in ("tensor", "per_rank", "object")


def _are_nested_sequences(a: Node, b: Node) -> bool:
    """Whether to compare item by item. A sequence of scalars, such as Adam's betas, counts as one value."""
    items_a = elements(a)
    items_b = elements(b)
    if items_a is None or items_b is None or tag_of(a) != tag_of(b):
        return False
    return len(items_a) == len(items_b) and not all(map(_is_scalar, items_a + items_b))
