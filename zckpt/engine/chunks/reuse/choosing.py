"""Which of a rank's files come from the base of an incremental save, and how the other chunks are packed.

Only whole files can be shared. In a plain checkpoint each is one chunk. In a packed one:

| The chunk | Its pack in the base | It goes |
|---|---|---|
| Is unchanged | Has only unchanged chunks of this rank's | With that pack, which is shared |
| Is unchanged | Has others too | Into a new pack of unchanged chunks, for the next save to share |
| Has changed, or needs slivers | | Into an ordinary pack |

So a run's first save mixes the two kinds, its second parts them, and the later ones share.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from zckpt.engine.chunks.gather import Chunk
from zckpt.engine.chunks.reuse.base import Base
from zckpt.engine.chunks.writer import ChunkWriter, Pack
from zckpt.format.index import Entry
from zckpt.threads import run_all

# One chunk that changes after all costs its whole pack, so packs of unchanged chunks are smaller than the others:
# of this size, unless that would make too many.
_PACK_BYTES = 64 << 20
_MOST_PACKS = 64
_LARGEST_PACK_BYTES = 2 << 30
# Chunks are sorted by size in this unit, so that all of the smallest go together.
_SIZE_UNIT = 4 << 10


class _Unchanged(NamedTuple):
    chunk: Chunk
    #: In the base.
    entry: Entry


class Reuse:
    """Takes one rank's unchanged files from a base. Each method returns what is left for `writer`."""

    def __init__(self, base: Base, writer: ChunkWriter) -> None:
        self._base, self._writer = base, writer
        self._is_packed = base.source.manifest.packed
        #: Each shared chunk's entry in the new checkpoint, with its array's path.
        self.entries: list[tuple[str, Entry]] = []
        #: The packs of unchanged chunks that must be written.
        self.new_packs: list[Pack] = []

    def take_chunks(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """For the chunks that this rank has whole."""
        threads = self._writer.threads_for(chunks)
        if not self._is_packed:
            largest_first = sorted(chunks, key=lambda chunk: -chunk.info.chunk_bytes)
            outcomes = run_all(self._take_file, largest_first, threads)
            return [chunk for chunk, is_taken in zip(largest_first, outcomes, strict=True) if not is_taken]
        found = list(zip(chunks, run_all(self._base.entry_like, chunks, threads), strict=True))
        self._take_packs([_Unchanged(chunk, entry) for chunk, entry in found if entry], threads)
        return [chunk for chunk, entry in found if entry is None]

    def take_arriving(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """For chunks that are whole only one at a time, which is no way to tell whether a pack is unchanged."""
        return (chunk for chunk in chunks if self._is_packed or not self._take_file(chunk))

    def take_documents(self, documents: Mapping[str, bytes], threads: int) -> dict[str, bytes]:
        """For Zarr documents, by their keys."""
        outcomes = run_all(lambda key: self._base.share_document(key, documents[key]), list(documents), threads)
        return {key: documents[key] for key, is_taken in zip(documents, outcomes, strict=True) if not is_taken}

    def _take_file(self, chunk: Chunk) -> bool:
        entry = self._base.entry_like(chunk)
        if entry is None or not self._base.is_whole_file([entry]) or not self._base.share(entry.file, [entry], [chunk]):
            return False
        self.entries.append((chunk.info.path, entry))
        return True

    def _take_packs(self, unchanged: list[_Unchanged], threads: int) -> None:
        by_file: defaultdict[str, list[_Unchanged]] = defaultdict(list)
        for one in sorted(unchanged, key=lambda one: one.entry.offset):
            by_file[one.entry.file].append(one)
        whole: dict[str, list[_Unchanged]] = {}
        loose: list[Chunk] = []
        for contents in by_file.values():
            if self._base.is_whole_file([one.entry for one in contents]):
                whole[self._writer.new_pack_key()] = contents
            else:
                loose += [one.chunk for one in contents]
        largest_first = sorted(whole, key=lambda key: -sum(one.entry.length for one in whole[key]))
        run_all(lambda key: self._take_pack(key, whole[key]), largest_first, threads)
        self.new_packs += [Pack(self._writer.new_pack_key(), chunks) for chunks in _group(loose)]

    def _take_pack(self, key: str, contents: list[_Unchanged]) -> None:
        if self._base.share(key, [one.entry for one in contents], [one.chunk for one in contents]):
            self.entries.extend([(chunk.info.path, replace(entry, file=key)) for chunk, entry in contents])
        else:  # under the same key, which replaces the file that was tried
            self.new_packs.append(Pack(key, [one.chunk for one in contents]))


def _group(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Unchanged chunks as packs. Those in one pack are within a factor of four in size.

    A small tensor may be unchanged by chance, as half of a LoRA adapter is after its first step. When it changes, it
    must not take the large frozen ones with it.
    """
    total = sum(chunk.info.chunk_bytes for chunk in chunks)
    limit = min(max(_PACK_BYTES, total // _MOST_PACKS), _LARGEST_PACK_BYTES)
    by_size: defaultdict[int, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        by_size[(chunk.info.chunk_bytes // _SIZE_UNIT).bit_length() // 2].append(chunk)
    for alike in by_size.values():
        pack: list[Chunk] = []
        size = 0
        for chunk in alike:
            if pack and size + chunk.info.chunk_bytes > limit:
                yield pack
                pack, size = [], 0
            pack.append(chunk)
            size += chunk.info.chunk_bytes
        yield pack
