"""Make a new checkpoint from an old one, in one process: copy, pack, unpack, reshard, rechunk."""

import contextlib
import functools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from zckpt.engine.buffers import Piece
from zckpt.engine.fetch import SavedBuffer, read_stored, whole_chunk
from zckpt.engine.save import new_manifest, require_space
from zckpt.engine.source import Source
from zckpt.engine.team import as_checkpoint_error
from zckpt.engine.verify import Meter, Progress, all_entries, verify
from zckpt.engine.writer import Chunk, ChunkWriter, Encoding, pack_batches, write_documents, write_part
from zckpt.errors import CheckpointError, CheckpointExistsError, CorruptCheckpointError
from zckpt.format import zarr_metadata
from zckpt.format.digests import sha256
from zckpt.format.index import Entry
from zckpt.format.layouts import Layout
from zckpt.format.manifest import Manifest, PartInfo, encode_manifest
from zckpt.format.names import chunk_key, pack_key, part_key
from zckpt.format.ranks import RankList
from zckpt.plan.authorship import Placed, Tables, build_tables
from zckpt.plan.boxes import index_at, whole
from zckpt.plan.resplit import Target, resplit_all
from zckpt.storage.base import Sink, Storage, WrongSizeError
from zckpt.threads import run_all, thread_count

# The chunks of one file, by tensor name, in the order in which they lie there.
_Contents = list[tuple[str, Entry]]


class _Rewrite:
    """An attempt at `destination`, filled by this process."""

    def __init__(self, source: Source, destination: Storage, sink: Sink, progress: Progress | None) -> None:
        self.source, self.sink = source, sink
        self.threads = max(source.threads, thread_count(remote=destination.remote))
        self._progress = progress

    def meter(self, total: int) -> Meter:
        return Meter(total, self._progress)

    def write_documents(self, manifest: Manifest) -> None:
        documents = zarr_metadata.documents(manifest.arrays().values(), manifest.compression, packed=manifest.packed)
        write_documents(self.sink, documents, self.threads)

    def copy_parts(self) -> None:
        def copy_part(part: PartInfo) -> None:
            self.sink.write(part_key(part.rank), [self.source.part_bytes(part.rank, "the index")])

        run_all(copy_part, self.source.manifest.parts, self.threads)

    def stream(self, contents: _Contents, meter: Meter, *, in_place: bool = False) -> Iterator[bytes | memoryview]:
        """The verified bytes of these chunks: end to end, or with `in_place` at the offsets that they have now."""
        end = 0
        for name, entry in contents:
            if in_place and entry.offset != end:
                raise CheckpointError(
                    f"The chunks in {self.source.url(entry.file)} do not lie end to end, as the format requires. "
                    "Convert the checkpoint with --plain."
                )
            end = entry.offset + entry.length
            for read in whole_chunk(self.source, name, entry):
                yield read_stored(self.source, read, ("sha256", "xxh3"))
                meter.add(read.stop - read.start)


def _rewrite(
    source: Source,
    destination: Storage,
    fill: Callable[[_Rewrite], Manifest],
    *,
    overwrite: bool,
    progress: Progress | None,
    resume_id: str | None = None,
) -> None:
    try:
        attempt = destination.begin(resume_id or secrets.token_hex(16), overwrite=overwrite)
        keep_files = resume_id is not None
        try:
            with contextlib.closing(destination.join(attempt.ticket)) as sink:
                manifest = fill(_Rewrite(source, destination, sink, progress))
                sink.finish()
            is_same = manifest is source.manifest and attempt.root == manifest.root
            attempt.commit(
                source.raw if is_same else encode_manifest(msgspec.structs.replace(manifest, root=attempt.root))
            )
        except (CorruptCheckpointError, CheckpointExistsError):
            keep_files = False  # trying again would not help
            raise
        finally:
            attempt.abort(keep_files=keep_files)
    except OSError as error:
        raise as_checkpoint_error(error, f"write {destination.url}") from error


def _files(source: Source) -> dict[str, _Contents]:
    source.load_parts({part.rank: "the index" for part in source.manifest.parts})
    files: defaultdict[str, _Contents] = defaultdict(list)
    for name in source.manifest.arrays():
        for _, entry in all_entries(source, name):
            files[entry.file].append((name, entry))
    return {file: sorted(contents, key=lambda one: one[1].offset) for file, contents in files.items()}


def _size(contents: _Contents) -> int:
    return sum(entry.length for _, entry in contents)


def copy(source: Source, destination: Storage, *, overwrite: bool = False, progress: Progress | None = None) -> None:
    """An interrupted copy leaves its files out of sight, and the same call takes them up again."""
    with contextlib.suppress(CheckpointError):
        if Source.open(destination).manifest.id == source.manifest.id and verify(destination, progress=progress):
            return

    def fill(job: _Rewrite) -> Manifest:
        files = _files(source)
        meter = job.meter(sum(map(_size, files.values())))

        def copy_file(file: str) -> None:
            if job.sink.adopt(file, _size(files[file]), functools.partial(_matches, source, files[file])):
                meter.add(_size(files[file]))
            else:
                job.sink.write(file, job.stream(files[file], meter, in_place=True))

        run_all(copy_file, list(files), job.threads)
        job.copy_parts()
        job.write_documents(source.manifest)
        return source.manifest

    # A repair of the same checkpoint must not take up the damaged files of the first copy.
    is_repair = overwrite and destination.holds_checkpoint()
    resume_id = None if is_repair else sha256(source.raw)[:32]
    _rewrite(source, destination, fill, overwrite=overwrite, progress=progress, resume_id=resume_id)


def _matches(source: Source, contents: _Contents, storage: Storage, key: str) -> bool:
    """Whether a file holds these chunks, by their SHA-256."""
    manifest = source.manifest
    try:
        with storage.open(key, [(0, 1)]) as read_into:
            for _, entry in contents:
                block = entry.length if manifest.compression else manifest.block_size
                for start, expected in zip(range(0, entry.length, block), entry.sha256, strict=True):
                    read_into(entry.offset + start, [data := memoryview(bytearray(min(block, entry.length - start)))])
                    if sha256(data) != expected:
                        return False
    except WrongSizeError:
        return False
    return True


def _derived(manifest: Manifest, tables: Tables | None = None, packed: bool | None = None, **changes: Any) -> Manifest:
    kept = {field: getattr(manifest, field) for field in ("world_size", "step", "metadata", "state", "parts")}
    return new_manifest(
        tables or Tables(manifest.tensors, manifest.layouts, manifest.writers),
        Encoding(manifest.compression, manifest.packed if packed is None else packed, manifest.block_size),
        **(kept | {"id": secrets.token_hex(16), "root": ""} | changes),
    )


def repack(
    source: Source, destination: Storage, *, packed: bool, overwrite: bool = False, progress: Progress | None = None
) -> None:
    """The same chunks, digests and ownership, in packs or in a file each."""
    manifest = source.manifest

    def fill(job: _Rewrite) -> Manifest:
        source.load_parts({part.rank: "the index" for part in manifest.parts})
        by_writer: dict[int, _Contents] = {part.rank: [] for part in manifest.parts}
        for name in manifest.arrays():
            for writer, entry in all_entries(source, name):
                by_writer[writer].append((name, entry))
        total = sum(map(_size, by_writer.values()))
        require_space(destination, total)
        meter = job.meter(total)
        files = {rank: _refiled(manifest, rank, contents, packed) for rank, contents in by_writer.items()}
        every = [pair for own in files.values() for pair in own.items()]
        run_all(lambda pair: job.sink.write(pair[0], job.stream(pair[1], meter)), every, job.threads)
        parts = [
            write_part(job.sink, rank, _moved_entries(manifest, own), source.rank_values(rank, "the index"))
            for rank, own in files.items()
        ]
        job.write_documents(new := _derived(manifest, packed=packed, parts=tuple(filter(None, parts))))
        return new

    _rewrite(source, destination, fill, overwrite=overwrite, progress=progress)


def _refiled(manifest: Manifest, rank: int, contents: _Contents, packed: bool) -> dict[str, _Contents]:
    if not packed:
        return {chunk_key(manifest.tensors[name].path, entry.chunk): [(name, entry)] for name, entry in contents}
    batches = pack_batches([entry.length for _, entry in contents], threads=4)
    return {pack_key(rank, number): contents[batch.start : batch.stop] for number, batch in enumerate(batches)}


def _moved_entries(manifest: Manifest, files: dict[str, _Contents]) -> Iterator[tuple[str, Entry]]:
    for file, contents in files.items():
        offset = 0
        for name, entry in contents:
            yield manifest.tensors[name].path, msgspec.structs.replace(entry, file=file, offset=offset)
            offset += entry.length


def reshard(
    source: Source,
    destination: Storage,
    target: Target,
    *,
    rechunk: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    layouts = resplit_all(source.manifest, target)
    fill = functools.partial(_rechunk if rechunk else _reassign, layouts, target.world_size, destination)
    _rewrite(source, destination, fill, overwrite=overwrite, progress=progress)


def _reassign(layouts: dict[str, Layout], world_size: int, destination: Storage, job: _Rewrite) -> Manifest:
    """New owners for the same files. Only where they cannot be linked are they read and copied."""
    source, manifest = job.source, job.source.manifest
    files = _files(source)
    meter = job.meter(sum(map(_size, files.values())))

    def link(file: str) -> None:
        name, last = files[file][-1]
        source.require_length(file, last.offset + last.length, name)
        if job.sink.link(file, source.storage, manifest.key(file)):
            meter.add(_size(files[file]))
        else:
            job.sink.write(file, job.stream(files[file], meter, in_place=True))

    run_all(link, list(files), job.threads)
    job.copy_parts()
    job.write_documents(manifest)
    numbers: dict[Layout, int] = {}
    distinct = {id(layout): layout for layout in layouts.values()}
    number_of = {key: numbers.setdefault(layout, len(numbers)) for key, layout in distinct.items()}
    tensors = {
        name: msgspec.structs.replace(info, layout=number_of[id(layouts[name])])
        for name, info in manifest.tensors.items()
    }
    return _derived(manifest, Tables(tensors, tuple(numbers), manifest.writers), world_size=world_size)


def _rechunk(layouts: dict[str, Layout], world_size: int, destination: Storage, job: _Rewrite) -> Manifest:
    """Write what the new ranks would have written."""
    source, manifest = job.source, job.source.manifest
    encoding = Encoding(manifest.compression, manifest.packed, manifest.block_size)
    arrays = manifest.arrays()
    placed = [
        Placed(name, (str(at),), info.dtype, layouts[name], info.library)
        for at, (name, info) in enumerate(arrays.items())
    ]
    planned = build_tables(placed, encoding.chunk_sizes)
    by_path = {old.path: msgspec.structs.replace(planned.tensors[name], path=old.path) for name, old in arrays.items()}
    tables = Tables(
        {name: by_path[info.path] for name, info in manifest.tensors.items()}, planned.layouts, planned.writers
    )
    chunks: defaultdict[int, list[Chunk]] = defaultdict(list, {part.rank: [] for part in manifest.parts})
    for name in arrays:
        info = tables.tensors[name]
        pieces = [Piece(whole(info.shape), SavedBuffer(source, name))]
        for place, writer in enumerate(RankList(tables.writers[info.writers])):
            chunks[writer].append(Chunk(info, index_at(place, info.grid), pieces))
    total = sum(_chunk_bytes(own) for own in chunks.values())
    require_space(destination, 0 if manifest.compression else total)
    meter = job.meter(total)
    parts = []
    for rank in sorted(chunks):
        own_writer = ChunkWriter(job.sink, rank, encoding, min(4, job.threads))
        own_writer.write_all(chunks[rank])
        parts.append(write_part(job.sink, rank, own_writer.entries, source.rank_values(rank, "the index")))
        meter.add(_chunk_bytes(chunks[rank]))
    job.write_documents(new := _derived(manifest, tables, world_size=world_size, parts=tuple(filter(None, parts))))
    return new


def _chunk_bytes(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.info.chunk_bytes for chunk in chunks)
