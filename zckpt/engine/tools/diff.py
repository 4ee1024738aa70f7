"""What differs between the contents of two checkpoints. Ranks, grids, packing and compression are not contents."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.tools.distance import Distance, combine, distance
from zckpt.engine.tools.scan import WINDOW_BYTES, chunk_windows, read_flat
from zckpt.format.manifest import TensorInfo
from zckpt.format.names import parents
from zckpt.format.values import MAPPINGS, TAG, Decoder, Node, canonical, elements, entries, tag_of
from zckpt.plan.boxes import Box, slabs, volume
from zckpt.threads import run_all

Section = Literal["step", "metadata", "state"]
Kind = Literal["only_in_a", "only_in_b", "value", "ranks", "shape", "dtype", "elements"]

_ABSENT = object()


@dataclass(frozen=True)
class Difference:
    section: Section
    name: str
    kind: Kind
    #: The node on each side; None on the side that lacks it.
    a: Node
    b: Node
    #: For tensors of one shape whose elements differ.
    distance: Distance | None = None


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    #: The tensors that both have, and those of them that digests alone showed to be equal.
    tensors: int = 0
    by_digest: int = 0


def diff(a: Source, b: Source, progress: Progress | None = None) -> Comparison:
    walk = _Walk(a, b)
    walk.compare("step", "step", a.manifest.step, b.manifest.step)
    walk.compare("metadata", None, a.manifest.metadata, b.manifest.metadata)
    walk.compare("state", None, a.manifest.state, b.manifest.state)
    walk.add_unreached()
    found = Comparison(walk.differences, len(walk.pairs))
    infos = {name: (a.manifest.tensors[left], b.manifest.tensors[right]) for name, (left, right) in walk.pairs.items()}
    # Tensors that are tied on both sides are read once.
    stored = {infos[name]: pair for name, pair in walk.pairs.items() if infos[name][0].shape == infos[name][1].shape}
    windows = {key: list(_windows(a, b, *pair)) for key, pair in stored.items()}
    jobs = [(key, box) for key, boxes in windows.items() for box in boxes]
    meter = Meter(sum(volume(box) * key[0].itemsize for key, box in jobs), progress)

    def measure(job: tuple[tuple[TensorInfo, TensorInfo], Box]) -> Distance | None:
        key, box = job
        measured = distance(read_flat(a, stored[key][0], box), read_flat(b, stored[key][1], box), box)
        meter.add(volume(box) * key[0].itemsize)
        return measured

    distances: dict[tuple[TensorInfo, TensorInfo], Distance | None] = {}
    for (key, _), measured in zip(jobs, run_all(measure, jobs, max(a.threads, b.threads)), strict=True):
        distances[key] = combine(distances.get(key), measured)
    for name, key in infos.items():
        left, right = key
        kind: Kind = "shape" if left.shape != right.shape else "dtype" if left.dtype != right.dtype else "elements"
        if kind != "elements" or distances.get(key):
            nodes = [_tensor_node(own) for own in walk.pairs[name]]
            found.differences.append(Difference("state", name, kind, nodes[0], nodes[1], distances.get(key)))
        elif not windows[key]:
            found.by_digest += 1
    return found


def _windows(a: Source, b: Source, name_a: str, name_b: str) -> Iterator[Box]:
    """What must be read of two tensors of one shape: all that their digests do not show to be equal."""
    left, right = a.manifest.tensors[name_a], b.manifest.tensors[name_b]
    indices = [entry.chunk for _, entry in a.entries(name_a)]  # the index shows that the shape is more than a claim
    if left.chunks != right.chunks:
        # Whole rows are consecutive in the chunks of both sides, however each is cut.
        yield from slabs(left.shape, WINDOW_BYTES // max(left.itemsize, right.itemsize))
        return
    is_comparable = left.dtype == right.dtype and a.manifest.compression == b.manifest.compression
    for index in indices:
        # Other digests prove nothing: padding, block sizes and compressors may differ around equal elements.
        if not is_comparable or a.entry(name_a, index).sha256 != b.entry(name_b, index).sha256:
            yield from chunk_windows(left if left.itemsize >= right.itemsize else right, index)


def _tensor_node(name: str) -> Node:
    return {TAG: "tensor", "name": name}


def _children(node: Node) -> dict[bytes, tuple[str, Node]] | None:
    """A mapping's entries by their exact keys, each with that key as a part of a name."""
    if type(node) is not dict or (TAG in node and node[TAG] not in MAPPINGS):
        return None
    pairs = node["value"] if TAG in node else node.items()
    return {canonical(key): (_key_text(key), item) for key, item in pairs}


def _key_text(key: Node) -> str:
    # Python refuses to write a very long integer in decimal.
    return str(Decoder().key(key, 0)) if len(canonical(key)) < 2000 or type(key) is str else f"{key!s:.80}"


def _is_scalar(node: Node) -> bool:
    return entries(node) is None and elements(node) is None and tag_of(node) not in ("tensor", "per_rank", "object")


class _Walk:
    """Goes down two trees side by side. It notes the values that differ, and pairs up the tensors."""

    def __init__(self, a: Source, b: Source) -> None:
        self._a, self._b = a, b
        self.differences: list[Difference] = []
        self.pairs: dict[str, tuple[str, str]] = {}

    def compare(self, section: Section, name: str | None, a: Node, b: Node) -> None:
        def below(key: object, left: Node, right: Node) -> None:
            self.compare(section, str(key) if name is None else f"{name}/{key}", left, right)

        def note(kind: Kind, left: Node, right: Node) -> None:
            self.differences.append(Difference(section, name or "", kind, left, right))

        tag = tag_of(a) if tag_of(a) == tag_of(b) else "mixed"
        if a is _ABSENT and b is _ABSENT:
            pass
        elif a is _ABSENT:
            note("only_in_b", None, b)
        elif b is _ABSENT:
            note("only_in_a", a, None)
        elif tag == "tensor":
            self.pairs[a["name"] if a["name"] == b["name"] else f"{a['name']} vs {b['name']}"] = a["name"], b["name"]
        elif tag == "per_rank":
            if a["world_size"] != b["world_size"]:
                note("ranks", a, b)
            for rank in range(min(a["world_size"], b["world_size"])):
                own = [(self._a, a["name"]), (self._b, b["name"])]
                below(rank, *(source.rank_values(rank, key).get(key, _ABSENT) for source, key in own))
        elif tag == "object" and a["type"] == b["type"] and not _is_scalar(a["value"]):
            self.compare(section, name, a["value"], b["value"])
        elif (first := _children(a)) is not None and (second := _children(b)) is not None:
            for key, (label, _) in (first | second).items():
                below(label, *(side[key][1] if key in side else _ABSENT for side in (first, second)))
        elif tag != "mixed" and (pairs := _nested_items(a, b)):
            for place, pair in enumerate(pairs):
                below(place, *pair)
        elif canonical(a) != canonical(b):
            note("value", a, b)

    def add_unreached(self) -> None:
        """Tensors that the walk did not pair: those inside values that differ, and any that no tree names."""
        tensors_a, tensors_b = self._a.manifest.tensors, self._b.manifest.tensors
        paired = {name for pair in self.pairs.values() for name in pair}
        noted = {one.name for one in self.differences if one.section == "state"}
        for name in tensors_a | tensors_b:
            if name in paired:
                continue
            if name in tensors_a and name in tensors_b:
                self.pairs[name] = name, name
            elif noted.isdisjoint([name, *parents(name)]):
                sides = (_tensor_node(name) if name in tensors else _ABSENT for tensors in (tensors_a, tensors_b))
                self.compare("state", name, *sides)


def _nested_items(a: Node, b: Node) -> list[tuple[Node, Node]]:
    """The pairs of items of two equally long sequences. None of a sequence of scalars, which counts as one value."""
    left, right = elements(a), elements(b)
    if left is None or right is None or len(left) != len(right) or all(map(_is_scalar, left + right)):
        return []
    return list(zip(left, right, strict=True))
