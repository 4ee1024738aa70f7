"""The places where a rank may find a copy of a step's files: its own node, other nodes, the directory and the mirror.

A place only gives what it has. None is trusted: `source` checks all bytes against the manifest's digests.
"""

import contextlib
import errno
import functools
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from msgspec import Struct, msgpack

from zckpt.engine.chunks.blocks import digests_of
from zckpt.engine.chunks.reads import Digest, block_steps
from zckpt.engine.chunks.source import read_manifest
from zckpt.engine.chunks.stored import StoredCheckpoint
from zckpt.engine.state.buffers import WINDOW, scratch
from zckpt.engine.tier.restoring.courier import Courier
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from zckpt.storage.base import Storage, WrongSizeError

Tier = Literal["local", "peer", "directory", "mirror"]
TIERS: tuple[Tier, ...] = get_args(Tier)

#: The length of a digest in hexadecimal.
_DIGEST_CHARS: dict[Digest, int] = {"sha256": 64, "xxh3": 16}
# Between nodes, how a range was read is one byte: one of these, or an errno. None is 0, since a rank that has failed
# sends zeros, which must not make its sound files look damaged.
_TOO_SHORT, _READ_WELL = 254, 255


class Range(NamedTuple):
    """Some bytes of a file, which is named as the index names it."""

    file: str
    start: int
    stop: int
    #: How many of them one digest answers for.
    block: int


class Found(NamedTuple):
    """What a place has of a range."""

    #: As long as the range. After an error, some or all of it is arbitrary.
    data: memoryview
    error: OSError | None


class Place(ABC):
    """For any number of threads."""

    #: For messages.
    name: str
    tier: Tier

    @abstractmethod
    def read(self, ranges: Sequence[Range]) -> list[Found]:
        """Read each range, as far as it is there."""


class Folder(Place):
    """A place that this rank reads itself."""

    @abstractmethod
    def checkpoint(self) -> StoredCheckpoint:
        """The step as it lies here. Raises OSError if it does not, or cannot be reached."""

    def read(self, ranges: Sequence[Range]) -> list[Found]:
        memories = [np.empty(one.stop - one.start, np.uint8).data for one in ranges]
        try:
            checkpoint = self.checkpoint()
        except OSError as error:
            return [Found(memory, error) for memory in memories]
        return [
            Found(memory, _read_what_is_there(checkpoint.storage, checkpoint.manifest.key(one.file), one.start, memory))
            for one, memory in zip(ranges, memories, strict=True)
        ]


class OwnNode(Folder):
    """The step's folder on this rank's node."""

    tier = "local"

    def __init__(self, name: str, checkpoint: StoredCheckpoint) -> None:
        self.name, self._checkpoint = name, checkpoint

    def checkpoint(self) -> StoredCheckpoint:
        return self._checkpoint


class SharedFolder(Folder):
    """The step in the directory or the mirror. That may be slow or down, so it is not touched until it is needed."""

    def __init__(self, tier: Tier, storage: Storage, wanted: StoredCheckpoint, cleanup: contextlib.ExitStack) -> None:
        self.name, self.tier = storage.url, tier
        self._storage, self._wanted, self._cleanup = storage, wanted, cleanup
        self._lock = threading.Lock()

    def checkpoint(self) -> StoredCheckpoint:
        with self._lock:
            opened = self._opened
        if isinstance(opened, OSError):
            raise opened
        return opened

    @functools.cached_property
    def _opened(self) -> StoredCheckpoint | OSError:
        """On an object store the files lie under a root that only this copy's own manifest names."""
        try:
            place, raw = read_manifest(self._storage)
            found = StoredCheckpoint(self._cleanup.enter_context(place.spooled()), raw)
        except CorruptCheckpointError:
            return StoredCheckpoint(self._storage, self._wanted.raw)
        except CheckpointNotFoundError:
            return FileNotFoundError(self.name)
        except CheckpointError as error:
            return OSError(str(error.__cause__ or error))
        if found.manifest.id != self._wanted.manifest.id:
            return FileNotFoundError(self.name)
        return found


class _Question(Struct, frozen=True, array_like=True):
    """The answer has, for each range, its bytes or the digests of its blocks. Then come the ranges' outcomes."""

    ranges: Sequence[Range]
    digest: Digest | None

    def sizes(self) -> list[int]:
        if self.digest is None:
            return [one.stop - one.start for one in self.ranges]
        return [-(-(one.stop - one.start) // one.block) * _DIGEST_CHARS[self.digest] for one in self.ranges]

    def split(self, answer: memoryview) -> tuple[list[memoryview], memoryview]:
        edges = [0, *itertools.accumulate(self.sizes())]
        return [answer[start:stop] for start, stop in itertools.pairwise(edges)], answer[edges[-1] :]

    def answer_bytes(self) -> int:
        return sum(self.sizes()) + len(self.ranges)


class OtherNode(Place):
    """The step's folder on another node. One of that node's ranks reads it, and calls `answer`."""

    tier = "peer"

    def __init__(self, name: str, rank: int, courier: Courier) -> None:
        self.name, self._rank, self._courier = name, rank, courier

    def read(self, ranges: Sequence[Range]) -> list[Found]:
        return self._ask(_Question(ranges, None))

    def digests(self, ranges: Sequence[Range], digest: Digest) -> list[str | None]:
        """For each range, the digests of its blocks end to end; None if it is not all there. No block travels."""
        return [None if error else str(data, "ascii") for data, error in self._ask(_Question(ranges, digest))]

    def _ask(self, question: _Question) -> list[Found]:
        parts, outcomes = question.split(
            self._courier.ask(self._rank, msgpack.encode(question), question.answer_bytes())
        )
        return [Found(part, _error_of(outcome)) for part, outcome in zip(parts, outcomes, strict=True)]


def answer(folder: Storage, encoded: memoryview) -> memoryview:
    """What a node says to a question of `OtherNode`. Trouble with its disk is part of the answer, and no failure."""
    question = msgpack.decode(encoded, type=_Question)
    reply = np.empty(question.answer_bytes(), np.uint8).data
    parts, outcomes = question.split(reply)
    for number, (one, part) in enumerate(zip(question.ranges, parts, strict=True)):
        if question.digest is None:
            error = _read_what_is_there(folder, one.file, one.start, part)
        else:
            error = _hash(folder, one, question.digest, part)
        outcomes[number] = _outcome_of(error)
    return reply


def _hash(folder: Storage, wanted: Range, digest: Digest, into: memoryview) -> OSError | None:
    """Fill `into` with the digests of a range's blocks, or return why not."""
    found: list[str] = []
    try:
        with scratch() as window, folder.open(wanted.file, [(wanted.start, wanted.stop)]) as read_into:
            for start, stop in block_steps(wanted.start, wanted.stop, WINDOW, wanted.block):
                data = window[: stop - start] if stop - start <= WINDOW else np.empty(stop - start, np.uint8).data
                read_into(start, data)
                found += digests_of(data, wanted.block, digest)
    except OSError as error:
        return error
    into[:] = "".join(found).encode()
    return None


def _read_what_is_there(storage: Storage, key: str, start: int, into: memoryview) -> OSError | None:
    """Fill `into`, or return why not. Of a file that was cut short, the blocks before the cut are still of use."""

    def read(stop: int) -> None:
        if start < stop:
            with storage.open(key, [(start, stop)]) as read_into:
                read_into(start, into[: stop - start])

    try:
        read(start + len(into))
    except OSError as error:
        into[:] = bytes(len(into))  # what this memory held before must not pass for the file's bytes
        if isinstance(error, WrongSizeError):
            with contextlib.suppress(OSError):
                read(min(storage.size(key), start + len(into)))
        return error.with_traceback(None)
    return None


def _outcome_of(error: OSError | None) -> int:
    if error is None:
        return _READ_WELL
    if isinstance(error, WrongSizeError):
        return _TOO_SHORT
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if error.errno and 0 < error.errno < _TOO_SHORT:
        return error.errno
    return errno.EIO


def _error_of(outcome: int) -> OSError | None:
    if outcome == _READ_WELL:
        return None
    if outcome == _TOO_SHORT:
        return WrongSizeError()
    number = outcome or errno.EIO
    return OSError(number, os.strerror(number))
