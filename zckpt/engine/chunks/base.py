"""The *base* of a new checkpoint: an earlier one, whose files it takes over instead of writing them again.

A file is linked first and checked afterwards, in its new place. So what was checked is what gets committed, even if
the base is removed or replaced meanwhile. Whatever is wrong with a base, the answer here is just "no", and the caller
writes that file itself.
"""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from zckpt.engine.chunks import compare
from zckpt.engine.chunks.fetch import inflate, read_stored, whole_chunk
from zckpt.engine.chunks.gather import Chunk
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.results import log
from zckpt.engine.state.buffers import scratch
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.digests import BlockHash, sha256_blocks, xxh3_blocks
from zckpt.format.index import Entry
from zckpt.format.manifest import Manifest
from zckpt.storage.base import Sink, Storage, WrongSizeError

# Read and then hashed in steps of this size, so that the hash finds them in the processor's cache.
_STEP_BYTES = 1 << 20
# In an object store a copy takes three requests, and a put one. And the copy saves no space.
_LEAST_REMOTE_BYTES = 64 << 10


def read_base(storage: Storage, destination: Storage, encoding: Encoding) -> bytes:
    """The manifest of the checkpoint at `storage`. Empty if no file of it can serve, and then the reason is logged."""
    try:
        source = Source.open(storage)
    except CheckpointError as error:
        problem = str(error)
    else:
        manifest = source.manifest
        if storage.remote != destination.remote:
            problem = "Files are not shared between a folder and an object store."
        elif Encoding(manifest.compression, manifest.packed, manifest.block_size) != encoding:
            problem = f"It has compression={manifest.compression!r} and packed={manifest.packed}."
        else:
            return source.raw
    log.warning("%s is written in full, since %s cannot be its base. %s", destination.url, storage.url, problem)
    return b""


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
        """The base's entry for the same chunk of the same array, if it was made from the same bytes."""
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
            is_same = compare.has_digests(chunk, entry, manifest.block_size)
        return entry if is_same else None

    def _inflates_to(self, chunk: Chunk, name: str, entry: Entry) -> bool:
        """Inflating the old frame takes less time than making a new one, which need not come out the same."""
        if compare.openings.rule_out(chunk, entry):
            return False
        (read,) = whole_chunk(self.source, name, entry)
        try:
            data = inflate(self.source, read, read_stored(self.source, read))
        except CorruptCheckpointError:
            self._tell_of_damage(entry.file)
            return False
        except CheckpointError as error:
            self.give_up(str(error))
            return False
        compare.openings.note(entry.xxh3[0], memoryview(data))
        return compare.has_bytes(chunk, data)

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

    def share(self, key: str, entries: Sequence[Entry], *, by_sha256: bool = False) -> bool:
        """Make the file with just these chunks the attempt's file `key`. If this fails, the caller must write `key`.

        The file's XXH3 is checked, which finds any damage. A caller that has not computed the entries' SHA-256 from
        bytes of its own asks for that too.
        """
        file = entries[0].file

        def is_right(storage: Storage, key: str) -> bool:
            is_intact = file_matches(storage, key, entries, self.source.manifest, by_sha256=by_sha256)
            if not is_intact:
                self._tell_of_damage(file)
            return is_intact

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
            self.give_up("It lies on another file system or in another bucket, or its files cannot be linked.")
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


def file_matches(storage: Storage, key: str, entries: Sequence[Entry], manifest: Manifest, *, by_sha256: bool) -> bool:
    """Whether a file is just these chunks, end to end, by the XXH3 of each block and perhaps by its SHA-256 too."""
    size = sum(entry.length for entry in entries)
    steps = _steps(entries, manifest)
    try:
        if storage.size(key) != size:
            return False
        with storage.open(key, [(start, stop) for _, _, start, stop in steps]) as read_into, scratch() as memory:
            for entry, first_block, start, stop in steps:
                length = stop - start
                data = memory[:length] if length <= len(memory) else np.empty(length, np.uint8).data
                read_into(start, data)
                block = length if manifest.compression else manifest.block_size
                if not _has(xxh3_blocks, data, block, entry.xxh3, first_block):
                    return False
                if by_sha256 and not _has(sha256_blocks, data, block, entry.sha256, first_block):
                    return False
    except (WrongSizeError, FileNotFoundError):
        return False
    return True


def _steps(entries: Sequence[Entry], manifest: Manifest) -> list[tuple[Entry, int, int, int]]:
    """Each step's chunk, its first block in that chunk, and where it starts and stops in the file."""
    steps = []
    for entry in entries:
        block = entry.length if manifest.compression else manifest.block_size
        step = max(block, _STEP_BYTES // block * block)
        for done in range(0, entry.length, step):
            steps.append((entry, done // block, entry.offset + done, entry.offset + min(done + step, entry.length)))
    return steps


def _has(hash_blocks: BlockHash, data: memoryview, block: int, listed: tuple[str, ...], first_block: int) -> bool:
    found = tuple(hash_blocks(data, block))
    return found == listed[first_block : first_block + len(found)]
