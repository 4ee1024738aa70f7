"""A committed checkpoint as its readers see it: the manifest, and the index parts as they are needed."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, MissingManifestError
from zckpt.format.digests import sha256
from zckpt.format.index import Entry, Part, decode_entries, decode_part
from zckpt.format.limits import MAX_MANIFEST_BYTES
from zckpt.format.manifest import NodeChecker, TensorInfo, decode_manifest, lfs_remedy, malformed
from zckpt.format.names import MANIFEST, part_key
from zckpt.format.ranks import RankList
from zckpt.plan.boxes import Box, Index, position, whole
from zckpt.plan.indexing import chunks_in
from zckpt.storage.base import Storage, WrongSizeError
from zckpt.threads import run_all, thread_count

# Allocations above this size must first be shown to have files behind them.
_LARGE_BYTES = 16 << 20
# Chunks are looked up this many at a time: their parts are fetched together, and a false claim is found early.
_BATCH_CHUNKS = 4096
# A manifest begins with its own digest, so these bytes tell it from any other.
_HEAD_BYTES = 96


def read_manifest(storage: Storage) -> tuple[Storage, bytes]:
    """Where the checkpoint lies, and its manifest's bytes."""
    try:
        for _ in range(2):  # an overwrite may finish between the two steps
            with contextlib.suppress(FileNotFoundError):
                place = storage.committed()
                return place, place.read(MANIFEST, MAX_MANIFEST_BYTES)
        raise _absence(storage)
    except WrongSizeError as error:
        raise CorruptCheckpointError(f"{storage.url}/{MANIFEST} is too large for a manifest: {error}.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {storage.url}: {error}. Check the path and the access to it.") from error


def _absence(storage: Storage) -> CheckpointError:
    if storage.holds_checkpoint():
        return MissingManifestError(
            f"{storage.url}/{MANIFEST} is missing, though other files of the checkpoint are there: it was deleted, "
            "or a copy is unfinished. Copy it again, or use another checkpoint."
        )
    hint = "Check the path."
    with contextlib.suppress(OSError):
        if steps := [name for name in storage.children() if name.startswith("step_")]:
            hint = f"It looks like a run's directory: name a checkpoint inside it, such as {steps[-1]}."
    return CheckpointNotFoundError(f"There is no checkpoint at {storage.url}. {hint}")


class Source:
    """Safe to share between threads."""

    def __init__(self, storage: Storage, raw: bytes) -> None:
        self.storage = storage
        self.raw = raw
        self.manifest = decode_manifest(raw, f"{storage.url}/{MANIFEST}")
        self.threads = thread_count(remote=storage.remote)
        self._part_infos = {part.rank: part for part in self.manifest.parts}
        self._writers = [RankList(runs) for runs in self.manifest.writers]
        self._parts: dict[int, Part] = {}
        self._entries: dict[tuple[int, str], dict[Index, Entry]] = {}
        self._locks: dict[int, threading.Lock] = {}

    @staticmethod
    def open(storage: Storage) -> "Source":
        return Source(*read_manifest(storage))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.storage, self.raw[:_HEAD_BYTES])

    def url(self, file: str) -> str:
        return f"{self.storage.url}/{self.manifest.key(file)}"

    def damage(self, file: str, what: str, needed_for: str) -> CheckpointError:
        """The error for a file that is not as the manifest says. `needed_for` names the tensor or value."""
        if self._is_gone():
            return CheckpointNotFoundError(
                f"The checkpoint at {self.storage.url} was removed or replaced while {needed_for!r} was being read "
                "from it, or lies on storage that is not shared by all ranks. Open it again, or take a newer one."
            )
        with contextlib.suppress(OSError):
            if remedy := lfs_remedy(self.storage.read(self.manifest.key(file), 1024)):
                return CorruptCheckpointError(f"{self.url(file)}, needed for {needed_for!r}, {remedy}.")
        return CorruptCheckpointError(
            f"{self.url(file)}, needed for {needed_for!r}, {what}. Restore it from a copy, or use another checkpoint."
        )

    def _is_gone(self) -> bool:
        head = bytearray(_HEAD_BYTES)
        try:
            with self.storage.open(MANIFEST, [(0, len(head))]) as read_into:
                read_into(0, memoryview(head))
        except OSError as error:
            return isinstance(error, FileNotFoundError | WrongSizeError)
        return not self.raw.startswith(head)

    @contextlib.contextmanager
    def reading(self, file: str, needed_for: str) -> Iterator[str]:
        """Gives the file's key, and turns what storage raises into errors that name the file."""
        try:
            yield self.manifest.key(file)
        except FileNotFoundError as error:
            raise self.damage(file, "is missing", needed_for) from error
        except WrongSizeError as error:
            raise self.damage(file, f"has the wrong size: {error}", needed_for) from error
        except OSError as error:
            raise CheckpointError(
                f"Cannot read {self.url(file)}, needed for {needed_for!r}: {error}. Check the storage and try again."
            ) from error

    def part_bytes(self, rank: int, needed_for: str) -> bytes:
        if (expected := self._part_infos.get(rank)) is None:
            with malformed(f"{self.storage.url}/{MANIFEST}"):
                raise ValueError(f"it lists no part for rank {rank}, which wrote some of {needed_for!r}")
        with self.reading(part_key(rank), needed_for) as key:
            data = self.storage.read(key, expected.size)
        if len(data) != expected.size or sha256(data) != expected.sha256:
            raise self.damage(part_key(rank), "does not match its SHA-256 in the manifest", needed_for)
        return data

    def part(self, rank: int, needed_for: str) -> Part:
        if rank not in self._parts:
            with self._locks.setdefault(rank, threading.Lock()):
                if rank not in self._parts:
                    data = self.part_bytes(rank, needed_for)
                    with malformed(self.url(part_key(rank))):
                        part = decode_part(data)
                        for node in part.values.values():
                            NodeChecker(self.manifest.tensors, per_rank=False).decode(node)
                    self._parts[rank] = part
        return self._parts[rank]

    def load_parts(self, needs: dict[int, str]) -> None:
        """Fetch several ranks' parts at once; each comes with a name that it is needed for."""
        run_all(
            lambda rank: self.part(rank, needs[rank]), [one for one in needs if one not in self._parts], self.threads
        )

    def rank_values(self, rank: int, needed_for: str) -> dict[str, Any]:
        """The nodes of one rank's per-rank values, by name."""
        return self.part(rank, needed_for).values if rank in self._part_infos else {}

    def writer(self, info: TensorInfo, index: Index) -> int:
        return self._writers[info.writers][position(index, info.grid)]

    def listed(self, rank: int, name: str) -> dict[Index, Entry]:
        """The chunks of a tensor that one rank's part lists."""
        info = self.manifest.tensors[name]
        if (rank, info.path) not in self._entries:
            part = self.part(rank, name)
            with malformed(f"{self.url(part_key(rank))}, needed for {name!r},"):
                self._entries[rank, info.path] = decode_entries(part, info, self.manifest)
        return self._entries[rank, info.path]

    def entry(self, name: str, index: Index, writer: int | None = None) -> Entry:
        rank = self.writer(self.manifest.tensors[name], index) if writer is None else writer
        if index not in (listed := self.listed(rank, name)):
            with malformed(self.url(part_key(rank))):
                raise ValueError(f"it has no entry for chunk {list(index)} of {name!r}")
        return listed[index]

    def entries(self, name: str, boxes: Iterable[Box] | None = None) -> Iterator[tuple[int, Entry]]:
        """The writer and the entry of each chunk that these boxes touch; by default, of all chunks in C order."""
        info = self.manifest.tensors[name]
        boxes = [whole(info.shape)] if boxes is None else boxes
        indices = (index for box in boxes for index in chunks_in(box, info.chunks))
        while batch := [(index, self.writer(info, index)) for index in itertools.islice(indices, _BATCH_CHUNKS)]:
            self.load_parts({writer: name for _, writer in batch})
            yield from ((writer, self.entry(name, index, writer)) for index, writer in batch)

    def require_length(self, file: str, length: int, needed_for: str) -> None:
        with self.reading(file, needed_for) as key:
            if (size := self.storage.size(key)) < length:
                raise WrongSizeError(f"it has {size} bytes, and should have at least {length}")

    def require_end_to_end(self, file: str, contents: Sequence[tuple[str, Entry]]) -> None:
        """`contents` are all of a file's chunks, each with its tensor's name, by ascending offset."""
        end = 0
        for name, entry in contents:
            if entry.offset != end:
                with malformed(f"The index of {self.url(file)}, needed for {name!r},"):
                    raise ValueError("its chunks do not lie end to end")
            end += entry.length

    def require_backing(self, name: str, boxes: Iterable[Box], nbytes: int) -> None:
        """Before reads are planned and `nbytes` allocated for these boxes, check that they are more than a claim."""
        ends: dict[str, int] = {}
        for _, entry in self.entries(name, boxes):
            ends[entry.file] = max(ends.get(entry.file, 0), entry.offset + entry.length)
        if nbytes > _LARGE_BYTES:
            run_all(lambda file: self.require_length(file, ends[file], name), list(ends), self.threads)

    def require_plausible(self, name: str) -> None:
        """For those that cannot say what they will read: a large tensor must at least have its last chunk listed."""
        info = self.manifest.tensors[name]
        if info.nbytes > _LARGE_BYTES or math.prod(info.grid) > _BATCH_CHUNKS:
            self.entry(name, tuple(count - 1 for count in info.grid))


def _reopen(storage: Storage, head: bytes) -> Source:
    """Unpickling, as in each task of a dask worker, reads the manifest once per process."""
    slot = _reopened(storage.url, head)
    if not slot:
        source = Source.open(storage)
        if not source.raw.startswith(head):
            raise CheckpointNotFoundError(f"The checkpoint at {storage.url} was replaced. Open it again.")
        slot.append(source)
    return slot[0]


@functools.lru_cache(maxsize=4)
def _reopened(url: str, head: bytes) -> list[Source]:
    return []
