"""Move the verified files of a checkpoint into an attempt. `rewrite` decides which files, and commits."""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from zckpt.engine.chunks.fetch import Read, take_in, whole_chunk
from zckpt.engine.chunks.reuse.base import open_base, read_base
from zckpt.engine.chunks.reuse.files import file_matches
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding, write_documents
from zckpt.engine.progress import Meter, Progress
from zckpt.errors import CheckpointError
from zckpt.format import zarr_metadata
from zckpt.format.index import Entry
from zckpt.format.manifest import Manifest
from zckpt.format.names import INDEX, part_key
from zckpt.storage.base import Repeatable, Sink, Storage
from zckpt.threads import run_all, thread_count


class StoredChunk(NamedTuple):
    """A chunk's entry, with the name of its tensor."""

    name: str
    entry: Entry


#: The chunks of one file, in the order in which they lie there.
Contents: TypeAlias = list[StoredChunk]


def size_of(contents: Contents) -> int:
    """The length of the file."""
    return sum(chunk.entry.length for chunk in contents)


def chunks_by_writer(source: Source) -> dict[int, Contents]:
    """All chunks of a checkpoint, under the rank whose part lists them. Every part has a list."""
    chunks: dict[int, Contents] = {part.rank: [] for part in source.manifest.parts}
    source.load_parts(dict.fromkeys(chunks, "the index"))
    for name in source.manifest.arrays():
        for writer, entry in source.entries(name):
            chunks[writer].append(StoredChunk(name, entry))
    return chunks


def files_of(source: Source) -> dict[str, Contents]:
    """The chunk files and packs of a checkpoint."""
    return _by_file(source, itertools.chain.from_iterable(chunks_by_writer(source).values()))


def files_of_writer(source: Source, rank: int) -> dict[str, Contents]:
    """The chunk files and packs that one part lists. No other part is read."""
    paths = source.part(rank, "the index").arrays
    names = [name for name, info in source.manifest.arrays().items() if info.path in paths]
    chunks = [StoredChunk(name, entry) for name in names for entry in source.listed(rank, name).values()]
    return _by_file(source, chunks)


def _by_file(source: Source, chunks: Iterable[StoredChunk]) -> dict[str, Contents]:
    files: defaultdict[str, Contents] = defaultdict(list)
    for chunk in chunks:
        files[chunk.entry.file].append(chunk)
    for file, contents in files.items():
        contents.sort(key=lambda chunk: chunk.entry.offset)
        source.require_end_to_end(file, contents)
    return files


def writers_in(storage: Storage, manifest: Manifest) -> list[int]:
    """The writers whose parts lie in a folder that may have only some of the checkpoint's files."""
    keys = {f"{INDEX}/{name}" for name in storage.child(manifest.key(INDEX)).listing().files}
    return [part.rank for part in manifest.parts if part_key(part.rank) in keys]


def documents_of(manifest: Manifest) -> dict[str, bytes]:
    """The Zarr documents of a checkpoint, by key."""
    return zarr_metadata.documents(manifest.arrays().values(), manifest.compression, packed=manifest.packed)


def threads_between(source: Source, destination: Storage) -> int:
    """As many threads as the slower side needs."""
    return max(source.threads, thread_count(remote=destination.remote))


class Transfer:
    """Writes a source's files to the sink of an attempt at `destination`."""

    def __init__(self, source: Source, destination: Storage, sink: Sink, progress: Progress | None) -> None:
        self.source, self.destination, self.sink = source, destination, sink
        self.threads = threads_between(source, destination)
        self._progress = progress

    def write_documents(self, manifest: Manifest) -> None:
        """Write the Zarr documents that follow from the new manifest."""
        write_documents(self.sink, documents_of(manifest), self.threads)

    def copy_part(self, rank: int) -> int:
        """Copy an index part as it is, and return its size."""
        data = self.source.part_bytes(rank, "the index")
        self.sink.write(part_key(rank), [data])
        return len(data)

    def carry_over(self, files: dict[str, Contents], shortcut: Callable[[str, Contents], bool] | None = None) -> None:
        """Give the attempt these files. Those for which `shortcut` fails are read, checked and written."""
        meter = Meter(sum(map(size_of, files.values())), self._progress)

        def try_shortcut(file: str) -> bool:
            is_done = shortcut is not None and shortcut(file, files[file])
            if is_done:
                meter.add(size_of(files[file]))
            return is_done

        outcomes = run_all(try_shortcut, list(files), self.threads)
        left = [file for file, is_done in zip(files, outcomes, strict=True) if not is_done]
        self.destination.require_space(sum(size_of(files[file]) for file in left))
        run_all(lambda file: self.write_verified(file, files[file], meter), left, self.threads)

    def write_verified(self, file: str, contents: Contents, meter: Meter | None = None) -> None:
        """Write one file, checking each block as it is read. Without a `meter`, progress is that of this file."""
        meter = meter or Meter(size_of(contents), self._progress)
        reads = [read for name, entry in contents for read in whole_chunk(self.source, name, entry)]
        counted = 0

        def pieces() -> Iterator[memoryview]:
            nonlocal counted
            for number, read in enumerate(reads):
                yield self._read(read)
                if number == counted:  # and not again if the sink begins the file anew
                    counted += 1
                    meter.add(read.stop - read.start)

        self.sink.write(file, Repeatable(pieces))

    def _read(self, read: Read) -> memoryview:
        """The stored bytes, checked against both digests. The source may take them from more places than one."""
        data = np.empty(read.stop - read.start, np.uint8).data
        self.source.fetch_stored([(read, data)], "sha256")
        take_in(self.source, read, data, "xxh3", copy=False)
        return data

    def adopt(self, file: str, contents: Contents) -> bool:
        """A shortcut: keep what an interrupted run wrote, once its digests have shown it to be right."""
        entries = [chunk.entry for chunk in contents]
        is_right = functools.partial(file_matches, entries=entries, manifest=self.source.manifest, by_sha256=True)
        return self.sink.adopt(file, size_of(contents), is_right)

    def sharing_with(self, storage: Storage) -> Callable[[str, Contents], bool] | None:
        """A shortcut: take a file from the checkpoint at `storage` if it has the same digests. None if it cannot be."""
        manifest = self.source.manifest
        encoding = Encoding(manifest.compression, manifest.packed, manifest.block_size)
        base = open_base(storage, read_base(storage, self.destination), encoding, self.sink)
        if base is None:
            return None

        unreadable = threading.Event()

        def share(file: str, contents: Contents) -> bool:
            if unreadable.is_set():
                return False
            try:
                entries = _same_chunks_in(base.source, contents)
            except CheckpointError as error:
                unreadable.set()
                base.give_up(str(error))
                return False
            return bool(entries) and base.is_whole_file(entries) and base.share(file, entries)

        return share


def _same_chunks_in(base: Source, contents: Contents) -> list[Entry]:
    """The base's entries for these chunks, if all lie in one file and have the same bytes. No other part is read."""
    entries = []
    for name, own in contents:
        info = base.manifest.tensors.get(name)
        if info is None or not _is_in_grid(own.chunk, info.grid):
            return []
        entry = base.entry(name, own.chunk)
        if (entry.length, entry.sha256, entry.xxh3) != (own.length, own.sha256, own.xxh3):
            return []
        entries.append(entry)
    return entries if len({entry.file for entry in entries}) == 1 else []


def _is_in_grid(index: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    return len(index) == len(grid) and all(at < count for at, count in zip(index, grid, strict=True))
