"""Make a new checkpoint from an old one, in one process: copy, pack, unpack, reshard, rechunk."""

import contextlib
import functools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from zckpt.engine.chunks.fetch import SavedBuffer
from zckpt.engine.chunks.source import Source, read_manifest
from zckpt.engine.chunks.writer import Encoding, pack_batches, write_for_all_ranks, write_part
from zckpt.engine.progress import Progress
from zckpt.engine.tools.transfer import Contents, Transfer, derived, documents_of, files_of, size_of, transfer
from zckpt.engine.tools.verify import verify
from zckpt.errors import (
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedVersionError,
)
from zckpt.format.digests import sha256
from zckpt.format.index import Entry
from zckpt.format.layouts import Layout
from zckpt.format.manifest import Manifest, rerooted
from zckpt.format.names import chunk_key, pack_key, part_key
from zckpt.plan.authorship import Placed, Tables, build_tables
from zckpt.plan.boxes import whole
from zckpt.plan.resplit import Target, resplit_all
from zckpt.storage.base import Storage
from zckpt.threads import run_all


def is_same_checkpoint(one: Source, other: Source) -> bool:
    """Whether the manifests agree on everything but where the files lie. They hold the digests of all the rest."""
    return one.raw == other.raw or rerooted(one.raw, "") == rerooted(other.raw, "")


def copy(source: Source, destination: Storage, *, overwrite: bool = False, progress: Progress | None = None) -> None:
    """An interrupted copy leaves its files out of sight, and the same call takes them up again."""
    try:
        old = Source.open(destination)
    except (CheckpointNotFoundError, CorruptCheckpointError, UnsupportedVersionError):
        old = None
    if old and is_same_checkpoint(source, old):
        if (report := verify(destination, progress=progress)).ok:
            return
        if not overwrite:
            raise CheckpointExistsError(
                f"{destination.url} holds a copy of this checkpoint that does not verify. Pass overwrite=True to "
                f"replace it. {report.problems[0]}"
            )

    def fill(job: Transfer) -> Manifest:
        job.carry_over(files_of(source), job.adopt)
        run_all(job.copy_part, [part.rank for part in source.manifest.parts], job.threads)
        job.write_documents(source.manifest)
        return source.manifest

    # With the old manifest in it: after an interrupted swap, the attempt's folder holds the old checkpoint.
    resume_id = sha256(source.raw + (old.raw if old else b""))[:32]
    transfer(source, destination, fill, overwrite=overwrite, progress=progress, resume_id=resume_id)


def repack(
    source: Source, destination: Storage, *, packed: bool, overwrite: bool = False, progress: Progress | None = None
) -> None:
    """The same chunks, digests and ownership, in packs or in a file each."""
    manifest = source.manifest

    def fill(job: Transfer) -> Manifest:
        source.load_parts({part.rank: "the index" for part in manifest.parts})
        by_writer: dict[int, Contents] = {part.rank: [] for part in manifest.parts}
        for name in manifest.arrays():
            for writer, entry in source.entries(name):
                by_writer[writer].append((name, entry))
        files = {rank: _refiled(manifest, rank, contents, packed) for rank, contents in by_writer.items()}
        every = {file: contents for own in files.values() for file, contents in own.items()}
        job.write_files(every, job.meter(sum(map(size_of, every.values()))))
        parts = run_all(
            lambda rank: write_part(
                job.sink, rank, _moved_entries(manifest, files[rank]), source.rank_values(rank, "the index")
            ),
            list(files),
            job.threads,
        )
        job.write_documents(new := derived(manifest, packed=packed, parts=tuple(filter(None, parts))))
        return new

    transfer(source, destination, fill, overwrite=overwrite, progress=progress)


def _refiled(manifest: Manifest, rank: int, contents: Contents, packed: bool) -> dict[str, Contents]:
    if not packed:
        return {chunk_key(manifest.tensors[name].path, entry.chunk): [(name, entry)] for name, entry in contents}
    batches = pack_batches([entry.length for _, entry in contents], threads=4)
    return {pack_key(rank, number): contents[batch.start : batch.stop] for number, batch in enumerate(batches)}


def _moved_entries(manifest: Manifest, files: dict[str, Contents]) -> Iterator[tuple[str, Entry]]:
    for file, contents in files.items():
        offset = 0
        for name, entry in contents:
            yield manifest.tensors[name].path, replace(entry, file=file, offset=offset)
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
    fill = functools.partial(_rechunk if rechunk else _reassign, layouts, target.world_size)
    transfer(source, destination, fill, overwrite=overwrite, progress=progress)


def _reassign(layouts: dict[str, Layout], world_size: int, job: Transfer) -> Manifest:
    """New owners for the same files. Only where they cannot be linked are they read and copied."""
    manifest = job.source.manifest
    _link_files(job)
    numbers: dict[Layout, int] = {}
    distinct = {id(layout): layout for layout in layouts.values()}
    number_of = {key: numbers.setdefault(layout, len(numbers)) for key, layout in distinct.items()}
    tensors = {name: replace(info, layout=number_of[id(layouts[name])]) for name, info in manifest.tensors.items()}
    return derived(manifest, Tables(tensors, tuple(numbers), manifest.writers), world_size=world_size)


def _link_files(job: Transfer) -> None:
    """The small files are linked too, since a link needs no fsync of its own."""
    source, manifest = job.source, job.source.manifest
    documents = documents_of(manifest)
    is_local = not (source.storage.remote or job.destination.remote)

    def link(file: str) -> bool:
        return job.sink.link(file, source.storage, manifest.key(file))

    def link_chunks(file: str, contents: Contents) -> bool:
        source.require_length(file, size_of(contents), contents[-1][0])
        return link(file)

    def link_part(rank: int) -> None:
        if not link(part_key(rank)):
            job.copy_part(rank)

    def link_document(file: str) -> None:
        expected = documents[file]
        with contextlib.suppress(OSError):  # no digest covers it, and it can be made anew
            if is_local and source.storage.read(manifest.key(file), len(expected)) == expected and link(file):
                return
        job.sink.write(file, [expected])

    job.carry_over(files_of(source), link_chunks)
    run_all(link_part, [part.rank for part in manifest.parts], job.threads)
    run_all(link_document, list(documents), job.threads)
    # Links are made by name and not read, so they would be another checkpoint's if one had taken this one's place.
    if read_manifest(source.storage)[1] != source.raw:
        raise CheckpointNotFoundError(
            f"The checkpoint at {source.storage.url} was replaced while it was being resharded. Run it again."
        )


def _rechunk(layouts: dict[str, Layout], world_size: int, job: Transfer) -> Manifest:
    """Write what the new ranks would have written."""
    source, manifest = job.source, job.source.manifest
    encoding = Encoding(manifest.compression, manifest.packed, manifest.block_size)
    arrays = manifest.arrays()
    for name, info in arrays.items():
        source.require_backing(name, [whole(info.shape)], info.nbytes)
    placed = [
        Placed(name, (str(at),), info.dtype, layouts[name], info.library)
        for at, (name, info) in enumerate(arrays.items())
    ]
    planned = build_tables(placed, encoding.chunk_sizes)
    by_path = {old.path: replace(planned.tensors[name], path=old.path) for name, old in arrays.items()}
    tables = Tables(
        {name: by_path[info.path] for name, info in manifest.tensors.items()}, planned.layouts, planned.writers
    )
    buffers = {tables.tensors[name]: SavedBuffer(source, name) for name in arrays}
    values = {part.rank: source.rank_values(part.rank, "the index") for part in manifest.parts}
    total = sum(math.prod(info.grid) * info.chunk_bytes for info in buffers)
    job.destination.require_space(0 if manifest.compression else total)
    parts = write_for_all_ranks(job.sink, buffers, tables, values, encoding, min(4, job.threads), job.meter(total).add)
    job.write_documents(new := derived(manifest, tables, world_size=world_size, parts=parts))
    return new
