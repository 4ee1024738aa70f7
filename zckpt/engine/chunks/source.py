"""A committed zckpt checkpoint as a saved state."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

from zckpt.engine.chunks.fetch import Digest, Read, fetch, plan_reads, read_together, require_files
from zckpt.engine.chunks.stored import HEAD_BYTES, StoredCheckpoint, was_removed
from zckpt.engine.saved.state import Reading, SavedState, Verify, Wanted
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, MissingManifestError
from zckpt.format.limits import MAX_MANIFEST_BYTES
from zckpt.format.names import MANIFEST
from zckpt.format.values import Node
from zckpt.storage.base import Storage, WrongSizeError, looks_like_a_manifest


def read_manifest(storage: Storage) -> tuple[Storage, bytes]:
    """Where the checkpoint lies, and its manifest's bytes.

    Raises CheckpointNotFoundError if there is no checkpoint, and MissingManifestError if one has lost its manifest.
    """
    # A commit, an overwrite or a removal may fall between any two steps here. So it takes two looks, and the manifest
    # counts as lost only if the checkpoint's other files were there both times.
    saw_files = []
    try:
        for _ in range(2):
            try:
                place = storage.committed()
                return place, place.read(MANIFEST, MAX_MANIFEST_BYTES)
            except OSError as error:
                if not was_removed(error, storage):
                    raise
            saw_files.append(storage.holds_checkpoint())
    except WrongSizeError as error:
        raise CorruptCheckpointError(f"{storage.url}/{MANIFEST} is too large for a manifest: {error}.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {storage.url}: {error}. Check the path and the access to it.") from error
    if all(saw_files):
        raise MissingManifestError(
            f"{storage.url}/{MANIFEST} is missing, though other files of the checkpoint are there: it was deleted, "
            "or a copy is unfinished. Copy it again, or use another checkpoint."
        )
    raise CheckpointNotFoundError(f"There is no checkpoint at {storage.url}. {_advice(storage)}")


def find_manifest(storage: Storage) -> tuple[Storage, bytes] | None:
    """As `read_manifest`, but None where the place may hold another format instead."""
    try:
        place, raw = read_manifest(storage)
    except MissingManifestError:
        raise
    except CheckpointError as error:
        # Without the right to list a bucket, S3 answers "forbidden" for a key that does not exist.
        if isinstance(error, CheckpointNotFoundError) or isinstance(error.__cause__, PermissionError):
            return None
        raise
    return (place, raw) if looks_like_a_manifest(raw) else None


def _advice(storage: Storage) -> str:
    with contextlib.suppress(OSError):
        steps = [name for name in storage.children() if name.startswith("step_")]
        if steps:
            return f"It looks like a run's directory: name a checkpoint inside it, such as {steps[-1]}."
    with contextlib.suppress(OSError):
        if storage.listing().files or storage.as_file().size:
            return "What lies there is not in zckpt's format. Check the path, or convert it first."
    return "Check the path."


class Source(StoredCheckpoint, SavedState):
    """One committed checkpoint, every block of which is verified as it is read."""

    format = "zckpt"
    has_digests = True
    has_ranks = True

    def __init__(self, storage: Storage, raw: bytes) -> None:
        super().__init__(storage, raw)
        self.url = storage.url

    @staticmethod
    def open(storage: Storage) -> "Source":
        """Read and check the manifest, and nothing else."""
        return Source(*read_manifest(storage))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.storage, self.raw[:HEAD_BYTES])

    def plan(self, wanted: Wanted) -> Reading:
        wanted = list(wanted)
        return ChunkReading(self, wanted, plan_reads(self, wanted))

    def fetch(self, reads: Sequence[Read], digest: Digest, *, copy: bool) -> None:
        """Check the reads' blocks, and with `copy` fill their buffers.

        A load gets all chunk bytes by this method and the next, so a subclass may take them from other places.
        """
        fetch(self, reads, digest, copy=copy)

    def fetch_stored(self, wanted: Sequence[tuple[Read, memoryview]], digest: Digest) -> None:
        """Put the checked bytes of each read, as they are stored, into its memory."""
        read_together(self, wanted, digest)

    def ranks_with_values(self) -> Collection[int]:
        return self._part_infos.keys()

    def rank_values(self, rank: int, needed_for: str) -> dict[str, Node]:
        if rank not in self._part_infos:
            return {}
        return self.part(rank, needed_for).values

    def values_of_ranks(self, world_size: int, needed_for: str) -> dict[int, dict[str, Node]]:
        """The ranks' parts are fetched together."""
        self.load_parts({rank: needed_for for rank in self._part_infos if rank < world_size})
        return super().values_of_ranks(world_size, needed_for)


class ChunkReading(Reading):
    """A full check is a pass of its own over the blocks' SHA-256. The copy checks the much cheaper XXH3."""

    def __init__(self, source: Source, wanted: Wanted, reads: list[Read]) -> None:
        self.source, self.wanted, self.reads = source, wanted, reads
        self.nbytes = sum(read.stop - read.start for read in reads)

    def check(self, verify: Verify) -> None:
        if verify == "full":
            self.source.fetch(self.reads, "sha256", copy=False)
        elif not self.source.storage.remote:
            require_files(self.source, self.reads)

    def copy(self) -> None:
        self.source.fetch(self.reads, "xxh3", copy=True)

    def fill(self, verify: Verify = "full") -> None:
        self.source.fetch(self.reads, "sha256" if verify == "full" else "xxh3", copy=True)


def _reopen(storage: Storage, head: bytes) -> Source:
    """Unpickle a source. Each task of a dask worker does that, so a process reads the manifest only once."""
    cached = _cache_slot(storage.url, head)
    if not cached:
        source = Source.open(storage)
        if not source.raw.startswith(head):
            raise CheckpointNotFoundError(f"The checkpoint at {storage.url} was replaced. Open it again.")
        cached.append(source)
    return cached[0]


@functools.lru_cache(maxsize=4)
def _cache_slot(url: str, head: bytes) -> list[Source]:
    """A list for the caller to put its source in. The storage, which opening needs, cannot be part of the key."""
    return []
