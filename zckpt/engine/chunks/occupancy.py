"""Which bytes of each pack belong to a chunk. Chunks that overlap could make a small pack stand for a huge tensor."""

import bisect
import threading
from collections import defaultdict
from typing import NamedTuple

from zckpt.format.index import Entry
from zckpt.plan.boxes import Index


class _Taken(NamedTuple):
    start: int
    stop: int
    path: str
    chunk: Index


class Occupancy:
    """The places of the chunks that a reader has met so far. Threads may share it."""

    def __init__(self) -> None:
        #: By file, ascending.
        self._taken: defaultdict[str, list[_Taken]] = defaultdict(list)
        self._lock = threading.Lock()

    def take(self, path: str, entry: Entry) -> bool:
        """Give a chunk of the array at `path` its bytes. False if another chunk has some of them."""
        new = _Taken(entry.offset, entry.offset + entry.length, path, entry.chunk)
        with self._lock:
            taken = self._taken[entry.file]
            at = bisect.bisect_right(taken, new.start, key=lambda one: one.stop)
            if at < len(taken) and taken[at].start < new.stop:
                return taken[at] == new
            taken.insert(at, new)
            return True
