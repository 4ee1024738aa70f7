"""Find tensors whose memory cannot be written, such as `torch.from_numpy(np.load(path, mmap_mode="r"))`.

torch takes every tensor for writable, and a write to such a one kills the process. Linux says which addresses they are.
"""

import bisect

from zckpt.engine.state.buffers import HostBuffer
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Span


class Protections:
    """The read-only ranges of this process's addresses. Listing them takes milliseconds, so a load does that once."""

    def __init__(self) -> None:
        self._ranges: list[Span] | None = None

    def allow_writing(self, addresses: Span) -> bool:
        """A refusal never rests on an old list, since other memory may have been given those addresses."""
        if self._ranges is None or _meets(self._ranges, addresses):
            self._ranges = _read_only_ranges()
        return not _meets(self._ranges, addresses)


class BorrowedBuffer(HostBuffer):
    """A tensor on the CPU whose memory torch may not have allocated."""

    def __init__(self, array: Array, protections: Protections) -> None:
        super().__init__(array)
        self._protections = protections

    @property
    def is_writable(self) -> bool:
        return super().is_writable and self._protections.allow_writing(self.footprint().bounds())


def _read_only_ranges() -> list[Span]:
    """Ascending; none where the system does not say."""
    ranges = []
    try:
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                addresses, permissions, _ = line.split(maxsplit=2)
                if b"w" not in permissions:
                    start, stop = addresses.split(b"-")
                    ranges.append((int(start, 16), int(stop, 16)))
    except OSError:
        return []
    return ranges


def _meets(ranges: list[Span], addresses: Span) -> bool:
    start, stop = addresses
    first = bisect.bisect_right(ranges, start, key=lambda one: one[1])
    return first < len(ranges) and ranges[first][0] < stop
