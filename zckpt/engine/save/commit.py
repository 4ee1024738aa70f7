"""The sequence by which every checkpoint comes to be, whether it is saved, copied, rewritten or converted.

1. **Check** a draft of its manifest by the reader's own rules, so that what is committed can be opened.
2. **Begin** an attempt. Storage refuses a destination that is taken.
3. **Join** it, in each process that writes.
4. **Make room.** Nothing is removed before this step, and nothing that could be foreseen is refused after it.
5. **Write** chunks, documents and parts, and make them durable.
6. **Commit** the manifest, which now lists the parts.

`NewCheckpoint` has the steps one by one, for ranks that vote between them. `write_checkpoint` takes them all in one
process, and `write_arrays` does so for whole tensors.
"""

import contextlib
import errno
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from zckpt.engine.chunks.writer import Encoding, new_manifest, write_documents, write_for_all_ranks
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.save.planning import check_footprint
from zckpt.engine.state.buffers import Buffer
from zckpt.errors import CheckpointError, CheckpointExistsError, CorruptCheckpointError, UnsupportedValueError
from zckpt.format import index, zarr_metadata
from zckpt.format.manifest import (
    Manifest,
    NodeChecker,
    PartInfo,
    TensorInfo,
    encode_manifest,
    parse_manifest,
    require_manifest_fits,
)
from zckpt.format.names import MANIFEST
from zckpt.format.sealing import HEAD_BYTES, MALFORMED, broken_rule, rerooted
from zckpt.format.values import Node
from zckpt.plan.authorship import Tables
from zckpt.storage.base import Attempt, Sink, Storage
from zckpt.threads import thread_count

# The most that an attempt's root, and each part, add to the JSON of a draft.
_ROOT_BYTES = 64
_PART_INFO_BYTES = 112


def draft_manifest(
    tables: Tables, encoding: Encoding, *, world_size: int, step: int | None, metadata: Node, state: Node
) -> Manifest:
    """The manifest of a new checkpoint, still without a root and parts."""
    return new_manifest(
        tables,
        encoding,
        id=secrets.token_hex(16),
        world_size=world_size,
        step=step,
        metadata=metadata,
        state=state,
        root="",
        parts=(),
    )


def check_rank_values(values: dict[str, Node], tensors: Collection[str]) -> int:
    """Check one rank's per-rank values as a reader will, and return how many bytes they add to its part."""
    with _refusing_what_readers_would():
        for node in values.values():
            NodeChecker(tensors, per_rank=False).decode(node)
        return len(msgspec.json.encode(values)) if values else 0


@dataclass(frozen=True)
class Draft:
    """A manifest that has passed the reader's checks, and has room for its root and its parts."""

    manifest: Manifest
    #: For a copy, the manifest's own bytes. They are kept, since they may have members of later versions.
    original: bytes | None = None

    @staticmethod
    def checked(manifest: Manifest, value_bytes: Mapping[int, int] | None = None) -> "Draft":
        """Raises UnsupportedValueError if the checkpoint would break a rule or a limit of the format.

        `value_bytes` has each rank's result of `check_rank_values`. Leave it out if the parts exist already.
        """
        part_sizes = {} if value_bytes is None else index.largest_part_sizes(manifest, value_bytes)
        index.require_part_fits(max(part_sizes.values(), default=0))
        with _refusing_what_readers_would():
            parse_manifest(encode_manifest(manifest, spare=_ROOT_BYTES + _PART_INFO_BYTES * len(part_sizes)))
        return Draft(manifest)

    @staticmethod
    def of_copy(manifest: Manifest, original: bytes) -> "Draft":
        """For a manifest that a reader has just accepted."""
        require_manifest_fits(len(original) + _ROOT_BYTES - len(manifest.root))
        return Draft(manifest, original)

    def encode(self, root: str, parts: tuple[PartInfo, ...]) -> bytes:
        """The manifest to commit."""
        if self.original is None:
            return encode_manifest(replace(self.manifest, root=root, parts=parts))
        return self.original if root == self.manifest.root else rerooted(self.original, root)


@contextlib.contextmanager
def _refusing_what_readers_would() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except MALFORMED as error:
        raise UnsupportedValueError(
            f"The checkpoint could not be read again, so it is not written: {broken_rule(error)}. Change that entry."
        ) from error


class NewCheckpoint:
    """One process's hold on a checkpoint that is not committed yet. Only the process that began it commits."""

    def __init__(self, storage: Storage, *, overwrite: bool, make_room: Callable[[int], None] = lambda _: None) -> None:
        """`make_room` may remove older checkpoints. It gets the number of bytes that are needed."""
        self._storage, self._overwrite, self._make_room = storage, overwrite, make_room
        self._begun: tuple[Draft, Attempt] | None = None
        self._sink: Sink | None = None
        self._need = 0
        self._has_made_room = False
        #: The start of the manifest, once the commit is under way.
        self._head = b""
        self._is_committed = False

    def begin(self, draft: Draft, need: int, attempt_id: str | None = None) -> str:
        """Begin an attempt that will take `need` bytes, and return the ticket for `join`."""
        self._need = need
        attempt_id = attempt_id or draft.manifest.id
        try:
            attempt = self._storage.begin(attempt_id, overwrite=self._overwrite)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.make_room()  # the disk has none even for an empty folder
            attempt = self._storage.begin(attempt_id, overwrite=self._overwrite)
        self._begun = draft, attempt
        return attempt.ticket

    def join(self, ticket: str) -> Sink:
        """Where this process puts its files."""
        try:
            self._sink = self._storage.join(ticket)
        except FileNotFoundError as error:
            raise CheckpointError(
                f"The storage at {self._storage.url} is not shared: what rank 0 created there cannot be seen here. "
                "Save to a file system or an object store that every rank can reach."
            ) from error
        return self._sink

    def make_room(self, shared: int = 0) -> None:
        """Let older checkpoints go, and refuse if the new one still cannot fit. `shared` bytes are in place already."""
        if not self._has_made_room:
            self._has_made_room = True
            need = max(0, self._need - shared)
            self._make_room(need)
            self._storage.require_space(need)

    def commit(self, parts: tuple[PartInfo, ...]) -> None:
        """Commit, once every process has finished its sink."""
        assert self._begun is not None
        draft, attempt = self._begun
        manifest = draft.encode(attempt.root, parts)
        self._head = manifest[:HEAD_BYTES]
        attempt.commit(manifest)
        self._is_committed = True

    def is_in_place(self) -> bool:
        """Whether readers find the checkpoint, though `commit` may still be removing the one that it replaced."""
        if self._is_committed or not self._head:
            return self._is_committed
        found = bytearray(HEAD_BYTES)
        with contextlib.suppress(OSError), self._storage.open(MANIFEST, [(0, HEAD_BYTES)]) as read_into:
            read_into(0, memoryview(found))
        return found == self._head

    def close(self, *, keep_files: bool = False) -> None:
        """Release what is held, and give the attempt up unless it was committed. May be called again."""
        try:
            if self._sink:
                self._sink.close()
        finally:
            if self._begun:
                _, attempt = self._begun
                attempt.abort(keep_files=keep_files)


def write_checkpoint(
    destination: Storage,
    draft: Draft,
    fill: Callable[[Sink], tuple[PartInfo, ...]],
    *,
    overwrite: bool,
    need: int = 0,
    resume_id: str | None = None,
) -> None:
    """Commit the files that `fill` writes, with the parts that it returns. `need` is their size, if that is known.

    With `resume_id`, a failure leaves the files out of sight, for the next call with the same id.
    """
    checkpoint = NewCheckpoint(destination, overwrite=overwrite)
    keep_files = resume_id is not None
    try:
        try:
            sink = checkpoint.join(checkpoint.begin(draft, need, resume_id))
            checkpoint.make_room()
            parts = fill(sink)
            sink.finish()
            checkpoint.commit(parts)
        except (CorruptCheckpointError, CheckpointExistsError):
            keep_files = False  # trying again would not help
            raise
        finally:
            checkpoint.close(keep_files=keep_files)
    except OSError as error:
        raise as_checkpoint_error(error, f"write {destination.url}") from error


def write_arrays(
    destination: Storage,
    manifest: Manifest,
    arrays: Mapping[TensorInfo, Buffer],
    values: Mapping[int, dict[str, Node]],
    *,
    overwrite: bool,
    threads: int | None = None,
    on_written: Callable[[int], None] = lambda _: None,
) -> None:
    """Commit, from this process alone, what the ranks of a `draft_manifest` would have written.

    Each buffer of `arrays` holds a whole tensor. `values` has each rank's per-rank values by name.
    """
    tables = Tables(manifest.tensors, manifest.layouts, manifest.writers)
    encoding = Encoding(manifest.compression, manifest.packed, manifest.block_size)
    workers = threads or thread_count(remote=destination.remote)
    draft = Draft.checked(manifest, {rank: check_rank_values(own, manifest.tensors) for rank, own in values.items()})

    def fill(sink: Sink) -> tuple[PartInfo, ...]:
        parts = write_for_all_ranks(sink, arrays, tables, values, encoding, workers, on_written)
        write_documents(sink, zarr_metadata.documents(arrays, encoding.compression, packed=encoding.packed), workers)
        return parts

    need = check_footprint(tables, encoding, destination.url)
    write_checkpoint(destination, draft, fill, overwrite=overwrite, need=need)
