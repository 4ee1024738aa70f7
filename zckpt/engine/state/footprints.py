"""Which addresses a buffer occupies, and which buffers share some."""

import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Index, Span

# Comparing each buffer with each other one takes quadratic time, so more than this many are all taken to overlap.
_MAX_COMPARED = 64
# The steps after which numpy gives up on the exact answer.
_MAX_WORK = 100_000


class Footprint(NamedTuple):
    """Strided memory on some device. Strides are in bytes."""

    device: str
    address: int
    shape: Index
    strides: Index
    itemsize: int

    @staticmethod
    def of(array: Array) -> "Footprint":
        """The footprint of a numpy array."""
        return Footprint("cpu", array.ctypes.data, array.shape, array.strides, array.itemsize)

    def bounds(self) -> Span:
        """The lowest address, and one past the highest."""
        low, high = _offsets(self.shape, self.strides, self.itemsize)
        return self.address + low, self.address + high

    def may_overlap_itself(self) -> bool:
        """False if each axis steps over all that the axes inside it reach. A sliding window does not."""
        return _may_overlap_itself(self.shape, self.strides, self.itemsize)


# A model has thousands of tensors but few geometries, so these two remember their answers.
@functools.lru_cache(maxsize=1024)
def _offsets(shape: Index, strides: Index, itemsize: int) -> Span:
    """The bounds, measured from the first element."""
    low, high = 0, itemsize
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


@functools.lru_cache(maxsize=1024)
def _may_overlap_itself(shape: Index, strides: Index, itemsize: int) -> bool:
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def overlapping_groups(footprints: Sequence[Footprint | None]) -> Iterator[list[int]]:
    """Groups of positions in the list. A footprint that is in no group shares no address with any, nor with itself.

    Address ranges are sorted first, which sets nearly all apart. The few whose ranges cross are then compared exactly,
    since the columns of one matrix cross without sharing anything.
    """
    known = {at: one for at, one in enumerate(footprints) if one is not None and 0 not in one.shape}
    for crossing in _crossing_ranges(known):
        if len(crossing) == 1 and not known[crossing[0]].may_overlap_itself():
            continue
        if len(crossing) > _MAX_COMPARED:
            yield crossing
            continue
        group = [
            at
            for at in crossing
            if known[at].may_overlap_itself()
            or any(_share(known[at], known[other]) for other in crossing if other != at)
        ]
        if group:
            yield group


def _crossing_ranges(footprints: dict[int, Footprint]) -> list[list[int]]:
    runs: list[list[int]] = []
    end = ("", 0)
    for device, (low, high), at in sorted((one.device, one.bounds(), at) for at, one in footprints.items()):
        if (device, low) >= end:
            runs.append([])
        runs[-1].append(at)
        end = max(end, (device, high))
    return runs


def _share(one: Footprint, other: Footprint) -> bool:
    try:
        return bool(np.shares_memory(_phantom(one), _phantom(other), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _phantom(footprint: Footprint) -> Array:
    """An array over a footprint, for numpy's arithmetic on addresses. It must not be read: it may lie on a device."""
    interface = {
        "version": 3,
        "data": (footprint.address, True),
        "shape": footprint.shape,
        "strides": footprint.strides,
        "typestr": f"|V{footprint.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
