"""The range of each tensor's values, and how many are not finite."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zckpt.engine.progress import Meter, Progress
from zckpt.engine.saved.state import SavedState, check_whole
from zckpt.engine.tools.scan import STEP, chunk_windows, chunks_of, read_flat
from zckpt.format.dtypes import Array, unpacked
from zckpt.plan.boxes import Box
from zckpt.threads import run_all


@dataclass(frozen=True)
class Stats:
    """`min` and `max` are of the finite elements, None without any; for complex ones, of their magnitudes."""

    min: int | float | None = None
    max: int | float | None = None
    nan: int = 0
    inf: int = 0

    def __add__(self, other: "Stats") -> "Stats":
        ends = [end for end in (self.min, self.max, other.min, other.max) if end is not None]
        return Stats(min(ends, default=None), max(ends, default=None), self.nan + other.nan, self.inf + other.inf)


def stats(source: SavedState, names: Sequence[str], progress: Progress | None = None) -> dict[str, Stats]:
    """Read these tensors, a window at a time on each thread. Raises CorruptCheckpointError at any damage."""
    tensors = source.manifest.tensors
    name_by_path = {tensors[name].path: name for name in names}  # tied tensors are read once
    meter = Meter(sum(tensors[name].nbytes for name in name_by_path.values()), progress)
    check_whole(source, names)
    windows: list[tuple[str, Box]] = []
    for name in name_by_path.values():
        for chunk in chunks_of(source, name):
            windows += [(name, box) for box in chunk_windows(tensors[name], chunk)]

    def measure(window: tuple[str, Box]) -> Stats:
        name, box = window
        values = read_flat(source, name, box)
        found = Stats()
        for start in range(0, values.size, STEP):
            found += _stats_of(unpacked(values[start : start + STEP]))
        meter.add(values.nbytes)
        return found

    totals = dict.fromkeys(name_by_path, Stats())
    for (name, _), found in zip(windows, run_all(measure, windows, source.threads), strict=True):
        totals[tensors[name].path] += found
    return {name: totals[tensors[name].path] for name in names}


@np.errstate(all="ignore")
def _stats_of(values: Array) -> Stats:
    if values.dtype.kind in "biu":
        return Stats(int(values.min()), int(values.max()))
    if values.itemsize < 4:  # exact, and numpy is many times faster at float32
        values = values.astype(np.float32)
    nan = inf = 0
    finite = np.isfinite(values)
    if not finite.all():
        nan = int(np.count_nonzero(np.isnan(values)))
        inf = values.size - int(np.count_nonzero(finite)) - nan
        values = values[finite]
    if not values.size:
        return Stats(nan=nan, inf=inf)
    if values.dtype.kind == "c":
        values = np.abs(values.astype(np.complex128))
    return Stats(float(values.min()), float(values.max()), nan, inf)
