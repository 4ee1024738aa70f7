"""The files of a committed checkpoint: its manifest, and the index parts as they are needed.

A manifest can claim any shape, with a right digest, in a few bytes. So no work and no memory may follow a shape until
`require_backing` or `require_plausible` has found files behind it.
"""

import contextlib
import errno
import functools
import itertools
import math
import random
import threading
from collections.abc import Iterable, Iterator, Sequence

from zckpt.engine.chunks.occupancy import Occupancy
from zckpt.engine.saved.node_folder import remedy_on_node
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from zckpt.format.digests import sha256
from zckpt.format.index import Entry, Part, decode_entries, decode_part
from zckpt.format.manifest import NodeChecker, TensorInfo, decode_manifest
from zckpt.format.names import MANIFEST, part_key
from zckpt.format.ranks import RankList
from zckpt.format.sealing import lfs_remedy, malformed
from zckpt.plan.boxes import Box, Index, index_at, position, whole
from zckpt.plan.indexing import chunks_in
from zckpt.storage.base import Storage, WrongSizeError
from zckpt.threads import run_all, thread_count

# Allocations above this size must first be shown to have files behind them.
_LARGE_BYTES = 16 << 20
# Chunks are looked up this many at a time: their parts are fetched together, and a false claim is found early.
BATCH_CHUNKS = 4096
# A manifest begins with its own digest, so these bytes tell it from any other.
HEAD_BYTES = 96
# How many chunks `require_plausible` tries before it gives a tensor up.
_SAMPLE_CHUNKS = 16
# No codec of Blosc's shrinks its input further: zstd, the best, spends 4 bytes on a block of 128 KiB.
_BEST_RATIO = 1 << 15


def was_removed(error: OSError, storage: Storage) -> bool:
    """NFS answers with ESTALE for a file that another machine has removed, but also for other faults."""
    if error.errno == errno.ESTALE:
        return not storage.holds_checkpoint()
    return isinstance(error, FileNotFoundError)


class StoredCheckpoint:
    """One committed checkpoint, for any number of threads to read.

    Many methods take `needed_for`, the name of a tensor or value, which their errors then give.
    """

    def __init__(self, storage: Storage, raw: bytes) -> None:
        self.storage = storage
        #: The manifest's bytes.
        self.raw = raw
        self.manifest = decode_manifest(raw, f"{storage.url}/{MANIFEST}")
        self.threads = thread_count(remote=storage.remote)
        self._part_infos = {part.rank: part for part in self.manifest.parts}
        self._writers = [RankList(runs) for runs in self.manifest.writers]
        self._parts: dict[int, Part] = {}
        self._entries: dict[tuple[int, str], dict[Index, Entry]] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._occupancy = Occupancy()
        self._plausible: set[str] = set()

    def url_of(self, file: str) -> str:
        """Where a file lies that the index names."""
        return f"{self.storage.url}/{self.manifest.key(file)}"

    def damage(self, file: str, what: str, needed_for: str) -> CheckpointError:
        """The error for a file that is not as the manifest says: damage, unless the whole checkpoint has gone."""
        if self._is_gone():
            return self._gone_error(needed_for)
        with contextlib.suppress(OSError):
            remedy = lfs_remedy(self.storage.read(self.manifest.key(file), 1024))
            if remedy:
                return CorruptCheckpointError(f"{self.url_of(file)}, needed for {needed_for!r}, {remedy}.")
        remedy = "Restore it from a copy, or use another checkpoint."
        if what == "is missing":
            remedy = self._remedy_on_node or remedy
        return CorruptCheckpointError(f"{self.url_of(file)}, needed for {needed_for!r}, {what}. {remedy}")

    @functools.cached_property
    def _remedy_on_node(self) -> str | None:
        return remedy_on_node(self.storage)

    def _is_gone(self) -> bool:
        """Whether the checkpoint was removed or replaced. Both take the manifest away before any other file."""
        head = bytearray(HEAD_BYTES)
        try:
            with self.storage.open(MANIFEST, [(0, len(head))]) as read_into:
                read_into(0, memoryview(head))
        except OSError as error:
            with contextlib.suppress(OSError):
                return isinstance(error, WrongSizeError) or was_removed(error, self.storage)
            return False
        return not self.raw.startswith(head)

    def _gone_error(self, needed_for: str) -> CheckpointNotFoundError:
        return CheckpointNotFoundError(
            f"The checkpoint at {self.storage.url} was removed or replaced while {needed_for!r} was being read "
            "from it, or lies on storage that is not shared by all ranks. Open it again, or take a newer one."
        )

    @contextlib.contextmanager
    def reading(self, file: str, needed_for: str) -> Iterator[str]:
        """Gives the file's key, and turns what storage raises into errors that name the file."""
        try:
            yield self.manifest.key(file)
        except OSError as error:
            raise self.read_error(error, file, needed_for) from error

    def read_error(self, error: OSError, file: str, needed_for: str) -> CheckpointError:
        """The error that names the file, for one that storage raised."""
        if isinstance(error, FileNotFoundError):
            return self.damage(file, "is missing", needed_for)
        if isinstance(error, WrongSizeError):
            return self.damage(file, f"has the wrong size: {error}", needed_for)
        if error.errno == errno.ESTALE and self._is_gone():
            return self._gone_error(needed_for)
        return CheckpointError(
            f"Cannot read {self.url_of(file)}, needed for {needed_for!r}: {error}. Check the storage and try again."
        )

    def part_bytes(self, rank: int, needed_for: str) -> bytes:
        """One rank's index part as it is stored, checked against the manifest."""
        expected = self._part_infos.get(rank)
        if expected is None:
            with malformed(f"{self.storage.url}/{MANIFEST}"):
                raise ValueError(f"it lists no part for rank {rank}, which wrote some of {needed_for!r}")
        with self.reading(part_key(rank), needed_for) as key:
            data = self.storage.read(key, expected.size)
        if len(data) != expected.size or sha256(data) != expected.sha256:
            raise self.damage(part_key(rank), "does not match its SHA-256 in the manifest", needed_for)
        return data

    def part(self, rank: int, needed_for: str) -> Part:
        """One rank's index part, which is read once."""
        if rank not in self._parts:
            with self._locks.setdefault(rank, threading.Lock()):
                if rank not in self._parts:
                    self._parts[rank] = self._read_part(rank, needed_for)
        return self._parts[rank]

    def _read_part(self, rank: int, needed_for: str) -> Part:
        data = self.part_bytes(rank, needed_for)
        with malformed(self.url_of(part_key(rank))):
            part = decode_part(data)
            for node in part.values.values():
                NodeChecker(self.manifest.tensors, per_rank=False).decode(node)
        return part

    def load_parts(self, needs: dict[int, str]) -> None:
        """Fetch several ranks' parts at once; each comes with a name that it is needed for."""
        missing = [rank for rank in needs if rank not in self._parts]
        run_all(lambda rank: self.part(rank, needs[rank]), missing, self.threads)

    def writer(self, info: TensorInfo, index: Index) -> int:
        """The rank whose part lists a chunk."""
        return self._writers[info.writers][position(index, info.grid)]

    def listed(self, rank: int, name: str) -> dict[Index, Entry]:
        """The chunks of a tensor that one rank's part lists."""
        info = self.manifest.tensors[name]
        if (rank, info.path) not in self._entries:
            part = self.part(rank, name)
            try:
                self._entries[rank, info.path] = decode_entries(part, info, self.manifest)
            except Exception:  # Only now is the message built, since this runs for each tensor.
                with malformed(f"{self.url_of(part_key(rank))}, needed for {name!r},"):
                    raise
        return self._entries[rank, info.path]

    def entry(self, name: str, index: Index, writer: int | None = None) -> Entry:
        """Where one chunk lies, and its digests. A caller that knows the `writer` saves looking it up."""
        if writer is None:
            writer = self.writer(self.manifest.tensors[name], index)
        listed = self.listed(writer, name)
        if index not in listed:
            with malformed(self.url_of(part_key(writer))):
                raise ValueError(f"it has no entry for chunk {list(index)} of {name!r}")
        return listed[index]

    def entries(self, name: str, boxes: Iterable[Box] | None = None) -> Iterator[tuple[int, Entry]]:
        """The writer and the entry of each chunk that these boxes touch; by default, of all chunks in C order."""
        info = self.manifest.tensors[name]
        if boxes is None:
            boxes = [whole(info.shape)]
        indices = (index for box in boxes for index in chunks_in(box, info.chunks))
        while batch := list(itertools.islice(indices, BATCH_CHUNKS)):
            writers = [self.writer(info, index) for index in batch]
            self.load_parts(dict.fromkeys(writers, name))
            for index, writer in zip(batch, writers, strict=True):
                yield writer, self.entry(name, index, writer)

    def require_length(self, file: str, length: int, needed_for: str) -> None:
        """Raise unless a file has at least `length` bytes."""
        try:
            size = self.storage.size(self.manifest.key(file))
            if size < length:
                raise WrongSizeError(f"it has {size} bytes, and should have at least {length}")
        except OSError as error:
            raise self.read_error(error, file, needed_for) from error

    def require_end_to_end(self, file: str, contents: Sequence[tuple[str, Entry]]) -> None:
        """Raise on a gap or an overlap among all of a file's chunks, given by offset, each with its tensor's name."""
        end = 0
        for name, entry in contents:
            if entry.offset != end:
                with malformed(f"The index of {self.url_of(file)}, needed for {name!r},"):
                    raise ValueError("its chunks do not lie end to end")
            end += entry.length

    def require_backing(self, name: str, boxes: Iterable[Box], nbytes: int) -> None:
        """Before reads are planned and `nbytes` allocated for these boxes, check that they are more than a claim.

        Each chunk must be listed, with stored bytes of its own. For a large allocation, the files must be there too.
        """
        ends: dict[str, int] = {}
        for _, entry in self.entries(name, boxes):
            self._require_own_bytes(name, entry)
            ends[entry.file] = max(ends.get(entry.file, 0), entry.offset + entry.length)
        if nbytes > _LARGE_BYTES:
            run_all(lambda file: self.require_length(file, ends[file], name), list(ends), self.threads)

    def _require_own_bytes(self, name: str, entry: Entry) -> None:
        """Refuse the two ways in which a small file could stand for a large tensor."""
        info = self.manifest.tensors[name]
        if self.manifest.compression and entry.length * _BEST_RATIO < info.chunk_bytes:
            problem = f"{entry.length} bytes cannot inflate to a chunk of {info.chunk_bytes}"
        elif self.manifest.packed and not self._occupancy.take(info.path, entry):
            problem = "its chunks overlap, and so do not lie end to end"
        else:
            return
        with malformed(f"The index of {self.url_of(entry.file)}, needed for {name!r},"):
            raise ValueError(problem)

    def require_plausible(self, name: str) -> None:
        """For a caller that cannot say what it will read: refuse a large tensor that is little more than a claim.

        What is intact of a damaged tensor stays readable, so one chunk with bytes behind it is enough. That chunk is
        sought at random, since a forged index would list just the ones that are known to be tried.
        """
        info = self.manifest.tensors[name]
        count = math.prod(info.grid)
        if info.path in self._plausible or (info.nbytes <= _LARGE_BYTES and count <= BATCH_CHUNKS):
            return
        self.entry(name, index_at(count - 1, info.grid))
        errors = []
        for place in random.SystemRandom().sample(range(count), min(count, _SAMPLE_CHUNKS)):
            try:
                self._require_chunk(name, index_at(place, info.grid))
            except CorruptCheckpointError as error:
                errors.append(error)
            else:
                self._plausible.add(info.path)
                return
        raise errors[0]

    def _require_chunk(self, name: str, index: Index) -> None:
        """Raise unless a chunk's file is there, and all that its writer lists of the tensor has bytes of its own."""
        writer = self.writer(self.manifest.tensors[name], index)
        entry = self.entry(name, index, writer)
        self.require_length(entry.file, entry.offset + entry.length, name)
        for listed in self.listed(writer, name).values():
            self._require_own_bytes(name, listed)
