"""Moves whole files from rank to rank, and checks each on arrival.

1. A rank *offers* its files to each of its partners: their keys, sizes and digests.
2. A partner links those that its own base holds intact, and answers with the ones that it wants.
3. Those go over the block exchange, end to end as one stream for each pair of ranks.

Only partners talk, so the cost for a rank does not grow with the job. A rank that fails plays on for the sake of the
others, and raises at the end. So a vote must follow.
"""

import contextlib
import itertools
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash
from msgspec import Struct, msgpack

from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.ranks.exchange import Exchange, Hop
from zckpt.errors import CheckpointError
from zckpt.storage.base import Storage
from zckpt.storage.local.sink import LocalSink, NewFile

T = TypeVar("T")

_MESSAGE_BYTES = 4 << 20
# A file is hashed in steps that stay in the processor's cache.
_STEP_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")


class FileInfo(Struct, frozen=True, array_like=True):
    """A file that a rank offers."""

    key: str
    size: int
    #: The XXH3-128 of all of it.
    digest: bytes
    #: Its key in the base, if it was taken from there.
    base_key: str | None = None


def describe(storage: Storage, key: str, base_key: str | None = None) -> FileInfo:
    """Read a file for its digest."""
    size = storage.size(key)
    digest = xxhash.xxh3_128()
    memory = np.empty(min(size, _STEP_BYTES), np.uint8).data
    with storage.open(key, [(0, size)]) as read_into:
        for start in range(0, size, _STEP_BYTES):
            step = memory[: size - start]
            read_into(start, step)
            digest.update(step)
    return FileInfo(key, size, digest.digest(), base_key)


class _Turn(NamedTuple):
    """One message of a stream. All ranks sort these alike, so all streams advance together."""

    start: int
    sender: int
    receiver: int
    nbytes: int


def move_files(
    communicator: Communicator,
    offers: Mapping[int, Sequence[FileInfo]],
    senders: Sequence[int],
    source: Storage,
    sink: LocalSink,
    base: Storage | None = None,
) -> int:
    """Send files of `source` to the ranks in `offers`, and put those of `senders` into `sink`, which is not finished.

    Returns how many bytes were sent. No file may be empty.
    """
    offered = _swap(communicator, offers, senders, list[FileInfo])
    failure = None
    try:
        wanted = {rank: [file for file in offered[rank] if not _link(file, base, sink)] for rank in senders}
    except Exception as error:
        failure, wanted = error, {rank: [] for rank in senders}
    to_send = _swap(communicator, wanted, list(offers), list[FileInfo])
    _stream(communicator, to_send, wanted, source, sink)
    if failure is not None:
        raise failure
    return sum(file.size for files in to_send.values() for file in files)


def _swap(
    communicator: Communicator, outgoing: Mapping[int, object], senders: Sequence[int], kind: type[T]
) -> dict[int, T]:
    """Send a message to each rank in `outgoing`, and get one from each of `senders`. Its length goes ahead of it."""
    sending = []
    for rank, message in outgoing.items():
        data = bytearray(msgpack.encode(message))
        sending += [communicator.send(memoryview(part), rank) for part in (bytearray(_LENGTH.pack(len(data))), data)]

    def receive(sizes: dict[int, int]) -> dict[int, bytearray]:
        buffers = {rank: bytearray(size) for rank, size in sizes.items()}
        for transfer in [communicator.receive(memoryview(buffer), rank) for rank, buffer in buffers.items()]:
            transfer.wait()
        return buffers

    lengths = receive(dict.fromkeys(senders, _LENGTH.size))
    messages = receive({rank: _LENGTH.unpack(length)[0] for rank, length in lengths.items()})
    for transfer in sending:
        transfer.wait()
    return {rank: msgpack.decode(data, type=kind) for rank, data in messages.items()}


def _link(file: FileInfo, base: Storage | None, sink: LocalSink) -> bool:
    """Whether the file could be taken from this node's base."""
    if base is None or file.base_key is None:
        return False

    def is_right(storage: Storage, key: str) -> bool:
        with contextlib.suppress(OSError):
            return describe(storage, key, file.base_key) == file
        return False

    try:
        base.size(file.base_key)
    except OSError:
        return False
    return sink.reuse(file.key, base, file.base_key, is_right)


def _stream(
    communicator: Communicator,
    to_send: Mapping[int, Sequence[FileInfo]],
    to_receive: Mapping[int, Sequence[FileInfo]],
    source: Storage,
    sink: LocalSink,
) -> None:
    own = communicator.rank
    turns = sorted(
        itertools.chain(
            *(_turns(own, rank, files) for rank, files in to_send.items()),
            *(_turns(rank, own, files) for rank, files in to_receive.items()),
        )
    )
    hops = [
        Hop(one.nbytes, None, [one.receiver]) if one.sender == own else Hop(one.nbytes, one.sender) for one in turns
    ]
    readers = {rank: _Reader(source, files) for rank, files in to_send.items()}
    writers = {rank: _Writer(sink, files, rank) for rank, files in to_receive.items()}
    exchange = Exchange(communicator, hops, lambda number: readers[turns[number].receiver].take(turns[number].nbytes))
    # A rank that cannot write still sends its files. Zeros would fail its partners, whose errors would hide its own.
    failure = None
    try:
        for number, data in exchange:
            if turns[number].receiver == own and failure is None:
                try:
                    writers[turns[number].sender].add(data)
                except Exception as error:  # but not Ctrl-C, after which this rank leaves at once
                    failure = error
    finally:
        for writer in writers.values():
            writer.close()
    if failure is not None:
        raise failure


def _turns(sender: int, receiver: int, files: Iterable[FileInfo]) -> Iterator[_Turn]:
    total = sum(file.size for file in files)
    for start in range(0, total, _MESSAGE_BYTES):
        yield _Turn(start, sender, receiver, min(_MESSAGE_BYTES, total - start))


class _Reader:
    """The sender's end of a stream."""

    def __init__(self, source: Storage, files: Iterable[FileInfo]) -> None:
        self._source = source
        self._files = deque(files)
        #: Within the first of them.
        self._offset = 0

    def take(self, nbytes: int) -> memoryview:
        """The next bytes, in memory of their own."""
        message = rest = np.empty(nbytes, np.uint8).data
        while rest:
            file = self._files[0]
            count = min(len(rest), file.size - self._offset)
            with self._source.open(file.key, [(self._offset, self._offset + count)]) as read_into:
                read_into(self._offset, rest[:count])
            rest = rest[count:]
            self._offset += count
            if self._offset == file.size:
                self._files.popleft()
                self._offset = 0
        return message


class _Writer:
    """The receiver's end of a stream."""

    def __init__(self, sink: LocalSink, files: Iterable[FileInfo], sender: int) -> None:
        self._sink = sink
        self._files = deque(files)
        self._sender = sender
        #: The first of the files, once it has been begun.
        self._open: NewFile | None = None
        self._digest = xxhash.xxh3_128()

    def add(self, data: memoryview) -> None:
        """Write the next bytes."""
        while data:
            file = self._files[0]
            self._open = self._open or self._sink.new_spare(file.key)
            count = min(len(data), file.size - self._open.size)
            self._digest.update(data[:count])
            self._open.add(data[:count])
            data = data[count:]
            if self._open.size == file.size:
                self._end_file(self._open)

    def _end_file(self, written: NewFile) -> None:
        file = self._files.popleft()
        if self._digest.digest() != file.digest:
            raise CheckpointError(
                f"The copy of {file.key} from rank {self._sender} is not what that rank wrote, so the step is not "
                "saved. Unless that rank has failed, check its disk and memory, and the network."
            )
        self._digest.reset()
        self._open = None
        self._sink.keep(written)

    def close(self) -> None:
        """Release a file that was left unfinished."""
        if self._open is not None:
            self._open.file.close_quietly()
