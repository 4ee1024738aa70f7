"""The range, mean, deviation and norm of each tensor's values, and how many are not finite."""

import math
import sys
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
class Moments:
    """The mean and the standard deviation of some numbers. Adding two gives those of all their numbers.

    No sum of squares is kept: it would overflow, and lose a small deviation beside a large mean.
    """

    count: int = 0
    mean: float = 0.0
    std: float = 0.0

    @property
    def norm(self) -> float:
        """The root of the sum of the squares."""
        return math.sqrt(self.count) * math.hypot(self.mean, self.std)

    def __add__(self, other: "Moments") -> "Moments":
        if not other.count:
            return self
        if not self.count:
            return other
        count = self.count + other.count
        own_share = self.count / count
        other_share = other.count / count
        half_gap = other.mean / 2 - self.mean / 2  # the whole gap could overflow
        half_shift = half_gap * other_share
        # The variance of the whole is that within each part, plus that between their means.
        between = half_gap * (2 * math.sqrt(own_share * other_share))
        std = math.hypot(self.std * math.sqrt(own_share), other.std * math.sqrt(other_share), between)
        return Moments(count, self.mean + half_shift + half_shift, std)


@dataclass(frozen=True)
class Stats:
    """`min`, `max` and `moments` are of the finite elements; for complex ones, of their magnitudes."""

    #: None without a finite element.
    min: int | float | None = None
    max: int | float | None = None
    nan: int = 0
    inf: int = 0
    moments: Moments = Moments()

    def __add__(self, other: "Stats") -> "Stats":
        ends = [end for end in (self.min, self.max, other.min, other.max) if end is not None]
        return Stats(
            min=min(ends, default=None),
            max=max(ends, default=None),
            nan=self.nan + other.nan,
            inf=self.inf + other.inf,
            moments=self.moments + other.moments,
        )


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
        found = stats_of(values)
        meter.add(values.nbytes)
        return found

    totals = dict.fromkeys(name_by_path, Stats())
    for (name, _), found in zip(windows, run_all(measure, windows, source.threads), strict=True):
        totals[tensors[name].path] += found
    return {name: totals[tensors[name].path] for name in names}


def stats_of(values: Array) -> Stats:
    """Of a flat array of any dtype."""
    found = Stats()
    for start in range(0, values.size, STEP):
        found += _stats_of_step(unpacked(values[start : start + STEP]))
    return found


@np.errstate(all="ignore")
def _stats_of_step(values: Array) -> Stats:
    if values.dtype.kind in "biu":
        low, high = int(values.min()), int(values.max())
        return Stats(low, high, moments=_moments_of(values, low, high))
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
    least, greatest = float(values.min()), float(values.max())
    return Stats(least, greatest, nan, inf, _moments_of(values, least, greatest))


def _moments_of(values: Array, least: float, greatest: float) -> Moments:
    """In float64, scaled by a power of two so that the squares neither overflow nor vanish."""
    if least == greatest:
        return Moments(values.size, float(least), 0.0)
    _, exponent = math.frexp(max(abs(least), abs(greatest)))
    scale = 2.0 ** max(exponent - 1, sys.float_info.min_exp)
    scaled = np.multiply(values, 1 / scale, dtype=np.float64)
    mean = float(scaled.mean())
    scaled -= mean
    variance = float(np.square(scaled, out=scaled).mean())
    return Moments(values.size, mean * scale, math.sqrt(variance) * scale)
