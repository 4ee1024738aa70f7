"""The *base* of a new checkpoint: an earlier one, whose files it takes over instead of writing them again.

A file is linked first and checked afterwards, in its new place. So what was checked is what gets committed, even if
the base is removed or replaced meanwhile. Whatever is wrong with a base, the answer here is just "no", and the caller
writes that file itself.
"""

import contextlib
from collections.abc import Callable, Sequence

from zckpt.engine.chunks import compare
from zckpt.engine.chunks.fetch import inflate, read_stored, whole_chunk
from zckpt.engine.chunks.gather import Chunk
from zckpt.engine.chunks.reuse.files import Finding, compare_file, file_matches
from zckpt.engine.chunks.source import Source, read_manifest
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.results import log
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.index import Entry
from zckpt.storage.base import Sink, Storage, WrongSizeError

# In an object store a copy takes three requests, and a put one. And the copy saves no space.
_LEAST_REMOTE_BYTES = 64 << 10


def read_base(storage: Storage, destination: Storage) -> bytes:
    """The manifest at `storage`, still unchecked. Empty if no file there can serve, and then the reason is logged."""
    if storage.remote != destination.remote:
        _tell_why_not(storage, "Files are not shared between a folder and an object store.")
        return b""
    try:
        _, raw = read_manifest(storage)
    except CheckpointError as error:
        _tell_why_not(storage, str(error))
        return b""
    return raw


def open_base(storage: Storage, raw: bytes, encoding: Encoding, sink: Sink, *, is_quiet: bool = False) -> "Base | None":
    """For what `read_base` gave. None unless that is a checkpoint with this encoding."""
    if not raw:
        return None
    try:
        source = Source(storage, raw)
    except CheckpointError as error:
        problem = str(error)
    else:
        manifest = source.manifest
        if Encoding(manifest.compression, manifest.packed, manifest.block_size) == encoding:
            return Base(source, sink)
        problem = f"It has compression={manifest.compression!r} and packed={manifest.packed}."
    if not is_quiet:
        _tell_why_not(storage, problem)
    return None


def _tell_why_not(storage: Storage, problem: str) -> None:
    log.warning("%s cannot be a base, so everything is written. %s", storage.url, problem)


class Base:
    """One process's use of a base, for one attempt. Threads may share it."""

    def __init__(self, source: Source, sink: Sink) -> None:
        self.source = source
        self._sink = sink
        self._names = {info.path: name for name, info in source.manifest.tensors.items()}
        #: False once a fault has shown that other files would fare no better.
        self._is_usable = True
        self._has_told_of_damage = False

    def entry_like(self, chunk: Chunk) -> Entry | None:
        """The base's entry for the same chunk of the same array, unless the chunk is seen to have changed."""
        manifest, own = self.source.manifest, chunk.info
        name = self._names.get(own.path)
        if name is None or not self._is_usable:
            return None
        info = manifest.tensors[name]
        if (info.dtype, info.shape, info.chunks) != (own.dtype, own.shape, own.chunks):
            return None
        try:
            entry = self.source.entry(name, chunk.index)
        except CheckpointError as error:
            self.give_up(str(error))
            return None
        if manifest.compression:
            is_same = self._inflates_to(chunk, name, entry)
        else:
            is_same = compare.seems_unchanged(chunk, entry, manifest.block_size)
        return entry if is_same else None

    def _inflates_to(self, chunk: Chunk, name: str, entry: Entry) -> bool:
        """Inflating the old frame takes less time than making a new one, which need not come out the same."""
        if compare.opens_otherwise(chunk, entry):
            return False
        (read,) = whole_chunk(self.source, name, entry)
        try:
            frame = read_stored(self.source, read, ("xxh3",) if compare.is_confirmed(entry) else ("sha256", "xxh3"))
            data = memoryview(inflate(self.source, read, frame))
        except CorruptCheckpointError:
            self._tell_of_damage(entry.file)
            return False
        except CheckpointError as error:
            self.give_up(str(error))
            return False
        compare.confirm(entry)
        compare.note_opening(entry.xxh3[0], data)

        def read_into(offset: int, buffer: memoryview) -> None:
            buffer[:] = data[offset : offset + len(buffer)]

        return compare.has_bytes(chunk, read_into, 0)

    def is_whole_file(self, entries: Sequence[Entry]) -> bool:
        """Whether these chunks, in this order, are all of one file of the base, and that is worth sharing."""
        end = 0
        for entry in entries:
            if entry.offset != end:
                return False
            end += entry.length
        if not self._is_usable or (self.source.storage.remote and end < _LEAST_REMOTE_BYTES):
            return False
        if not self.source.manifest.packed:
            return True
        with contextlib.suppress(OSError):
            return self.source.storage.size(self.source.manifest.key(entries[0].file)) == end
        return False

    def share(self, key: str, entries: Sequence[Entry], chunks: Sequence[Chunk] | None = None) -> bool:
        """Make the file with just these entries the attempt's file `key`. If this fails, the caller must write `key`.

        With the `chunks` that `entry_like` gave the entries for, an uncompressed file must have their very bytes, and
        a compressed one the frames that were found to. Without them, it must have its SHA-256.
        Its XXH3 is checked in each case.
        """
        file, manifest = entries[0].file, self.source.manifest

        def is_right(storage: Storage, key: str) -> bool:
            if chunks is None or manifest.compression:
                is_intact = file_matches(storage, key, entries, manifest, by_sha256=chunks is None)
                finding = Finding.RIGHT if is_intact else Finding.DAMAGED
            else:
                finding = compare_file(storage, key, entries, chunks, manifest.block_size)
            if finding is Finding.DAMAGED:
                self._tell_of_damage(file)
            return finding is Finding.RIGHT

        return self._reuse(key, file, is_right)

    def share_document(self, key: str, expected: bytes) -> bool:
        """As `share`, for a Zarr document. It is tried only in a folder, where a link costs less than a new file."""
        if self.source.storage.remote:
            return False

        def is_right(storage: Storage, key: str) -> bool:
            try:
                return storage.read(key, len(expected)) == expected
            except WrongSizeError:
                return False

        return self._reuse(key, key, is_right, may_lack=True)

    def _reuse(self, key: str, file: str, is_right: Callable[[Storage, str], bool], *, may_lack: bool = False) -> bool:
        if not self._is_usable:
            return False
        verdict: bool | None = None

        def judge(storage: Storage, key: str) -> bool:
            nonlocal verdict
            verdict = is_right(storage, key)
            return verdict

        try:
            self._sink.reuse(key, self.source.storage, self.source.manifest.key(file), judge)
        except OSError as error:
            if verdict:
                raise  # the file is the attempt's by now, and this may be a failed fsync of any of those
            if not isinstance(error, FileNotFoundError):
                self.give_up(f"{error}.")
            elif not may_lack:
                self._tell_of_damage(file)
            return False
        if verdict is None:
            self.give_up("It lies on another file system or in another bucket, or a file cannot get a further link.")
        return bool(verdict)

    def give_up(self, problem: str) -> None:
        """Log why no other file of the base will be tried."""
        if self._is_usable:
            self._is_usable = False
            log.warning("No more files are taken from the base %s. %s", self.source.url, problem)

    def _tell_of_damage(self, file: str) -> None:
        if not self._has_told_of_damage:
            self._has_told_of_damage = True
            log.warning(
                "%s is missing or damaged, so it is written anew. Verify the checkpoints that may share it.",
                self.source.url_of(file),
            )
