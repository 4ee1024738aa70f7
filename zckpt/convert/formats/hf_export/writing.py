"""One rank's work on a file: trade parts with the other ranks, and write the segments that are its own.

The segments are taken in rounds, which all ranks cut alike. In a round a rank starts all of its transfers before it
waits for any, so there is no deadlock, and the size of a round bounds the memory.
"""

import contextlib
import errno
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from zckpt.convert.formats.hf_export.segments import Part, Segment
from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.state.buffers import Buffer, bytes_of, scratch
from zckpt.engine.state.tensors import Tensor
from zckpt.format.dtypes import ITEMSIZE, Array, carrier
from zckpt.plan.boxes import Box, shape_of, within
from zckpt.storage.descriptors import Descriptor
from zckpt.storage.local import syscalls
from zckpt.storage.local.flusher import Flusher
from zckpt.threads import run_all, thread_count

# A round ends once any rank has this much to send and receive, or once it has this many parts in all.
_ROUND_BYTES = 32 << 20
_ROUND_PARTS = 2048
_SAMPLE_BYTES = 256


class Sample(Struct, frozen=True, array_like=True):
    """A few of the bytes that a rank has written, by which another can tell that they arrived."""

    file: str
    offset: int
    data: bytes


class _Job(NamedTuple):
    """A segment of this rank's, with the parts that others have sent, by their position in it."""

    segment: Segment
    received: dict[int, Array]


class Writer:
    """Writes this rank's segments. After a failure it goes on trading, since others wait for it; `finish` raises."""

    def __init__(self, communicator: Communicator, tensors: Mapping[str, Tensor]) -> None:
        self._communicator = communicator
        self._buffers: dict[str, dict[Box, Buffer]] = {name: dict(tensor.pieces) for name, tensor in tensors.items()}
        self._failure: Exception | None = None
        self._samples: dict[str, Sample] = {}

    def write_file(self, path: str, segments: Iterable[Segment]) -> None:
        """Do this rank's share of a file that exists, and sync it."""
        with contextlib.closing(_OutputFile(path)) as file:
            for round_ in _rounds(segments):
                jobs = self._trade(round_)
                if jobs and not self._failure:
                    with self._noting_failure():
                        file.open()
                        samples = run_all(lambda job: self._write(file, job), jobs, thread_count())
                        self._samples[path] = samples[-1]
            if not self._failure:
                with self._noting_failure():
                    file.sync()

    def finish(self) -> list[Sample]:
        """A sample of each file that this rank wrote to. Raises what went wrong."""
        if self._failure:
            raise self._failure
        return list(self._samples.values())

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def _trade(self, round_: list[Segment]) -> list[_Job]:
        """Send what other writers need of this rank, and receive what this one needs."""
        rank = self._communicator.rank
        jobs = []
        transfers = []
        for segment in round_:
            job = _Job(segment, {})
            for number, part in enumerate(segment.parts):
                source = part.source(segment.writer)
                if source == segment.writer or rank not in (source, segment.writer):
                    continue
                values = np.empty(shape_of(part.box), carrier(part.entry.spec.dtype))
                if rank == source:
                    with self._noting_failure():  # the vote then fails, so what is sent instead is never committed
                        self._read(part, values)
                    transfers.append(self._communicator.send(bytes_of(values), segment.writer))
                else:
                    job.received[number] = values
                    transfers.append(self._communicator.receive(bytes_of(values), source))
            if rank == segment.writer:
                jobs.append(job)
        for transfer in transfers:
            transfer.wait()
        return jobs

    def _read(self, part: Part, out: Array) -> None:
        buffer = self._buffers[part.entry.spec.name][part.region.box]
        buffer.read(within(part.box, part.region.box), out)

    def _write(self, file: "_OutputFile", job: _Job) -> Sample:
        segment = job.segment
        with scratch() as window:
            memory = window[: segment.stop - segment.start]
            for number, part in enumerate(segment.parts):
                place = _place_of(part, memory, segment.start)
                if number in job.received:
                    place[...] = job.received[number]
                else:
                    self._read(part, place)
            file.write(memory, segment.start)
            return Sample(os.path.basename(file.path), segment.start, bytes(memory[:_SAMPLE_BYTES]))


def _rounds(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    round_: list[Segment] = []
    traded: Counter[int] = Counter()
    parts = 0
    for segment in segments:
        round_.append(segment)
        parts += len(segment.parts)
        is_full = parts >= _ROUND_PARTS
        for part in segment.parts:
            source = part.source(segment.writer)
            if source != segment.writer:
                traded.update({source: part.nbytes, segment.writer: part.nbytes})
                is_full |= max(traded[source], traded[segment.writer]) >= _ROUND_BYTES
        if is_full:
            yield round_
            round_, traded, parts = [], Counter(), 0
    yield round_


def _place_of(part: Part, memory: memoryview, start: int) -> Array:
    """Where a part's elements go in memory that stands for the file's bytes from `start` on."""
    spec = part.entry.spec
    strides: list[int] = []
    stride = ITEMSIZE[spec.dtype]
    for size in reversed(spec.shape):
        strides.insert(0, stride)
        stride *= size
    offset = part.entry.offset_of(part.box) - start
    return np.ndarray(shape_of(part.box), carrier(spec.dtype), memory, offset, tuple(strides))


class _OutputFile:
    """A file that other ranks write to as well. Only the ranks that have something to write open it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file: Descriptor | None = None
        self._flusher = Flusher()

    def open(self) -> None:
        if self._file is None:
            self._file = Descriptor.open(self.path, os.O_WRONLY)

    def write(self, data: memoryview, offset: int) -> None:
        assert self._file is not None
        done = 0
        while done < len(data):
            count = os.pwrite(self._file.fd, data[done:], offset + done)
            if not count:
                raise OSError(errno.EIO, "The file system accepted no bytes", self.path)
            done += count
        self._flusher.add(self._file, self.path, done)

    def sync(self) -> None:
        if self._file is not None:
            self._flusher.finish()
            syscalls.sync_file(self._file.fd)
            self._file.close()  # NFS reports failed writes here
            syscalls.flush_drive(self.path)

    def close(self) -> None:
        self._flusher.close()
        if self._file is not None:
            self._file.close_quietly()
