"""What differs between the contents of two checkpoints.

Ranks, grids, packing, compression, the format's version, and a tensor's order in memory or placements are not contents.

`tree_diff.py` compares the plain values and pairs up the tensors. Of each pair, the chunks whose digests do not show
them to be equal are cut into windows, which threads read from both sides and compare.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.saved.state import SavedState, check_whole
from zckpt.engine.tools.distance import Distance, combine, distance
from zckpt.engine.tools.scan import WINDOW_BYTES, chunk_windows, chunks_of, read_flat
from zckpt.engine.tools.tree_diff import Difference, Kind, TensorPair, diff_trees, tensor_node
from zckpt.format.dtypes import FLOAT4_PAIRS
from zckpt.format.manifest import TensorInfo
from zckpt.plan.boxes import Box, slabs, volume
from zckpt.threads import run_all


@dataclass(frozen=True)
class Comparison:
    """The result of `diff`."""

    differences: list[Difference]
    #: The tensors that both have, and those of them that digests alone showed to be equal.
    tensors: int
    by_digest: int


def diff(a: SavedState, b: SavedState, progress: Progress | None = None) -> Comparison:
    """Compare two checkpoints. Raises CorruptCheckpointError if something that must be read is damaged."""
    trees = diff_trees(a, b)
    pairs = _with_ties_merged(a, b, trees.tensor_pairs)
    check_whole(a, (pair.a for pair in pairs.values()))
    check_whole(b, (pair.b for pair in pairs.values()))
    windows = {pair: list(_windows_to_read(a, b, pair)) for pair in dict.fromkeys(pairs.values())}
    distances = _measure(a, b, windows, progress)

    differences = list(trees.differences)
    by_digest = 0
    for name, pair in pairs.items():
        kind = _kind_of_difference(a.manifest.tensors[pair.a], b.manifest.tensors[pair.b], distances[pair])
        if kind is not None:
            own = trees.tensor_pairs[name]
            differences.append(Difference("state", name, kind, tensor_node(own.a), tensor_node(own.b), distances[pair]))
        elif not windows[pair] and a.has_digests and b.has_digests:
            by_digest += 1
    return Comparison(differences, len(pairs), by_digest)


def _with_ties_merged(a: SavedState, b: SavedState, pairs: dict[str, TensorPair]) -> dict[str, TensorPair]:
    """Replace each pair by the first that has the same two arrays, so that tied tensors are read once."""
    first: dict[tuple[str, str], TensorPair] = {}
    merged = {}
    for name, pair in pairs.items():
        paths = a.manifest.tensors[pair.a].path, b.manifest.tensors[pair.b].path
        merged[name] = first.setdefault(paths, pair)
    return merged


def _windows_to_read(a: SavedState, b: SavedState, pair: TensorPair) -> Iterator[Box]:
    """All of two tensors that their digests do not show to be equal. Nothing, if their numbers do not pair up."""
    info_a = a.manifest.tensors[pair.a]
    info_b = b.manifest.tensors[pair.b]
    if info_a.shape != info_b.shape or (info_a.dtype == FLOAT4_PAIRS) != (info_b.dtype == FLOAT4_PAIRS):
        return
    indices = chunks_of(a, pair.a)  # in any case, for its check
    wider = max(info_a, info_b, key=lambda info: info.itemsize)
    if not (isinstance(a, Source) and isinstance(b, Source)) or info_a.chunks != info_b.chunks:
        # Whole rows are consecutive in the chunks of both sides, however each is cut.
        yield from slabs(wider.shape, WINDOW_BYTES // wider.itemsize)
        return
    is_encoded_alike = info_a.dtype == info_b.dtype and a.manifest.compression == b.manifest.compression
    for index in indices:
        # Unequal digests prove nothing: padding, block sizes and compressors may differ around equal elements.
        if not is_encoded_alike or a.entry(pair.a, index).sha256 != b.entry(pair.b, index).sha256:
            yield from chunk_windows(wider, index)


def _measure(
    a: SavedState, b: SavedState, windows: dict[TensorPair, list[Box]], progress: Progress | None
) -> dict[TensorPair, Distance | None]:
    """How far apart each pair is in its windows; None where they agree."""
    jobs = [(pair, box) for pair, boxes in windows.items() for box in boxes]
    meter = Meter(sum(volume(box) * a.manifest.tensors[pair.a].itemsize for pair, box in jobs), progress)

    def compare(job: tuple[TensorPair, Box]) -> Distance | None:
        pair, box = job
        values_a = read_flat(a, pair.a, box)
        found = distance(values_a, read_flat(b, pair.b, box), box)
        meter.add(values_a.nbytes)
        return found

    distances: dict[TensorPair, Distance | None] = dict.fromkeys(windows)
    for (pair, _), found in zip(jobs, run_all(compare, jobs, max(a.threads, b.threads)), strict=True):
        distances[pair] = combine(distances[pair], found)
    return distances


def _kind_of_difference(a: TensorInfo, b: TensorInfo, measured: Distance | None) -> Kind | None:
    if a.shape != b.shape:
        return "shape"
    if a.dtype != b.dtype:
        return "dtype"
    if measured is not None:
        return "elements"
    return None
