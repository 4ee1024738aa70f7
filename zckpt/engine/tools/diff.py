"""What differs between the contents of two checkpoints.

Ranks, grids, packing, compression, the format's version, and a tensor's order in memory or placements are not contents.

`tree_diff.py` compares the plain values and pairs up the tensors. Of each pair, the chunks whose digests do not show
them to be equal are cut into windows, which threads read from both sides and compare.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.saved.state import SavedState, check_whole
from zckpt.engine.tools.distance import Distance, combine, distance
from zckpt.engine.tools.scan import WINDOW_BYTES, chunk_windows, chunks_of, read_flat
from zckpt.engine.tools.stats import stats_of
from zckpt.engine.tools.tree_diff import Difference, Kind, TensorPair, diff_trees, tensor_node
from zckpt.format.dtypes import FLOAT4_PAIRS, Array, numpy_dtype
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
    #: Those that differ, but by no more than the tolerance. They are not among the differences.
    tolerated: int


@dataclass
class _Windows:
    """The elements of a pair of tensors, as boxes."""

    to_compare: list[Box] = field(default_factory=list)
    equal_by_digest: list[Box] = field(default_factory=list)


@dataclass(frozen=True)
class _Measured:
    """What some windows of a pair have shown."""

    #: None where they agree.
    distance: Distance | None = None
    #: Of the finite elements of A; 0 unless it was asked for.
    norm_of_a: float = 0.0

    def __add__(self, other: "_Measured") -> "_Measured":
        return _Measured(combine(self.distance, other.distance), math.hypot(self.norm_of_a, other.norm_of_a))

    @property
    def relative_change(self) -> float:
        """The norm of B - A over that of A."""
        if self.distance is None or self.distance.norm == 0:
            return 0.0
        if self.norm_of_a == 0 or self.distance.norm == math.inf:
            return math.inf
        # A norm that overflows must not make a change look like none.
        return self.distance.norm / min(self.norm_of_a, sys.float_info.max)


def diff(
    a: SavedState,
    b: SavedState,
    progress: Progress | None = None,
    *,
    choose: Callable[[list[str]], list[str]] | None = None,
    relative: bool = False,
    tolerance: float | None = None,
) -> Comparison:
    """Compare two checkpoints. Raises CorruptCheckpointError if something that must be read is damaged.

    Args:
        a, b: The two.
        progress: Hears the bytes that are compared.
        choose: Gets the names in the two states, and gives those to compare. The step and metadata are then left out.
        relative: Measure each tensor's relative change. That reads all of A's tensor, if any of it differs.
        tolerance: A relative change up to this is no difference, unless the tensors hold integers.
    """
    relative = relative or tolerance is not None
    trees = diff_trees(a, b)
    if choose is not None:
        trees = trees.only(choose(sorted(trees.names)))
    pairs = _with_ties_merged(a, b, trees.tensor_pairs)
    check_whole(a, (pair.a for pair in pairs.values()))
    check_whole(b, (pair.b for pair in pairs.values()))
    windows = {pair: _windows_of(a, b, pair) for pair in dict.fromkeys(pairs.values())}
    measured = _measure(a, b, windows, progress, with_norms=relative)
    if relative:
        measured = _with_whole_norms(a, windows, measured)

    differences = list(trees.differences)
    by_digest = tolerated = 0
    for name, pair in pairs.items():
        info_a, info_b = a.manifest.tensors[pair.a], b.manifest.tensors[pair.b]
        found = measured[pair]
        kind = _kind_of_difference(info_a, info_b, found.distance)
        if kind is None:
            if not windows[pair].to_compare and a.has_digests and b.has_digests:
                by_digest += 1
        elif kind == "elements" and _is_tolerated(info_a, found, tolerance):
            tolerated += 1
        else:
            own = trees.tensor_pairs[name]
            difference = Difference("state", name, kind, tensor_node(own.a), tensor_node(own.b), found.distance)
            if relative and _elements_pair_up(info_a, info_b):
                difference = replace(difference, relative_change=found.relative_change)
            differences.append(difference)
    return Comparison(differences, len(pairs), by_digest, tolerated)


def _with_ties_merged(a: SavedState, b: SavedState, pairs: dict[str, TensorPair]) -> dict[str, TensorPair]:
    """Replace each pair by the first that has the same two arrays, so that tied tensors are read once."""
    first: dict[tuple[str, str], TensorPair] = {}
    merged = {}
    for name, pair in pairs.items():
        paths = a.manifest.tensors[pair.a].path, b.manifest.tensors[pair.b].path
        merged[name] = first.setdefault(paths, pair)
    return merged


def _elements_pair_up(a: TensorInfo, b: TensorInfo) -> bool:
    return a.shape == b.shape and (a.dtype == FLOAT4_PAIRS) == (b.dtype == FLOAT4_PAIRS)


def _windows_of(a: SavedState, b: SavedState, pair: TensorPair) -> _Windows:
    """None at all, if the elements of the two tensors do not pair up."""
    info_a = a.manifest.tensors[pair.a]
    info_b = b.manifest.tensors[pair.b]
    if not _elements_pair_up(info_a, info_b):
        return _Windows()
    indices = chunks_of(a, pair.a)  # in any case, for its check
    wider = max(info_a, info_b, key=lambda info: info.itemsize)
    if not (isinstance(a, Source) and isinstance(b, Source)) or info_a.chunks != info_b.chunks:
        # Whole rows are consecutive in the chunks of both sides, however each is cut.
        return _Windows(to_compare=list(slabs(wider.shape, WINDOW_BYTES // wider.itemsize)))
    is_encoded_alike = info_a.dtype == info_b.dtype and a.manifest.compression == b.manifest.compression
    windows = _Windows()
    for index in indices:
        # Unequal digests prove nothing: padding, block sizes and compressors may differ around equal elements.
        if is_encoded_alike and a.entry(pair.a, index).sha256 == b.entry(pair.b, index).sha256:
            windows.equal_by_digest += chunk_windows(wider, index)
        else:
            windows.to_compare += chunk_windows(wider, index)
    return windows


def _measure(
    a: SavedState, b: SavedState, windows: dict[TensorPair, _Windows], progress: Progress | None, *, with_norms: bool
) -> dict[TensorPair, _Measured]:
    """How far apart each pair is, in the windows that must be compared."""
    jobs = [(pair, box) for pair, own in windows.items() for box in own.to_compare]
    meter = Meter(sum(volume(box) * a.manifest.tensors[pair.a].itemsize for pair, box in jobs), progress)

    def compare(job: tuple[TensorPair, Box]) -> _Measured:
        pair, box = job
        values_a = read_flat(a, pair.a, box)
        found = _Measured(distance(values_a, read_flat(b, pair.b, box), box))
        if with_norms:
            found += _norm_of(values_a)
        meter.add(values_a.nbytes)
        return found

    measured = dict.fromkeys(windows, _Measured())
    for (pair, _), found in zip(jobs, run_all(compare, jobs, max(a.threads, b.threads)), strict=True):
        measured[pair] += found
    return measured


def _with_whole_norms(
    a: SavedState, windows: dict[TensorPair, _Windows], measured: dict[TensorPair, _Measured]
) -> dict[TensorPair, _Measured]:
    """Where only some chunks of a tensor have changed, the others count towards its norm too."""
    jobs = [(pair, box) for pair, own in windows.items() if measured[pair].distance for box in own.equal_by_digest]

    def read_norm(job: tuple[TensorPair, Box]) -> _Measured:
        pair, box = job
        return _norm_of(read_flat(a, pair.a, box))

    completed = dict(measured)
    for (pair, _), found in zip(jobs, run_all(read_norm, jobs, a.threads), strict=True):
        completed[pair] += found
    return completed


def _norm_of(values_a: Array) -> _Measured:
    return _Measured(norm_of_a=stats_of(values_a).moments.norm)


def _is_tolerated(info: TensorInfo, measured: _Measured, tolerance: float | None) -> bool:
    """Integers are counts, indices or codes, and do not differ by rounding."""
    if tolerance is None or numpy_dtype(info.dtype).kind in "biu":
        return False
    return measured.relative_change <= tolerance


def _kind_of_difference(a: TensorInfo, b: TensorInfo, measured: Distance | None) -> Kind | None:
    if a.shape != b.shape:
        return "shape"
    if a.dtype != b.dtype:
        return "dtype"
    if measured is not None:
        return "elements"
    return None
