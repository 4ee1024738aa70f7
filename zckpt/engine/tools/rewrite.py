"""Make a new checkpoint from an old one, in one process.

| Function | Chunks | Their files | Owners |
|---|---|---|---|
| `copy` | the same | the same | the same |
| `repack` | the same | packs, or one for each chunk | the same |
| `reshard` | the same | the same, linked where possible | new |
| `reshard` with `rechunk` | new | new | new |

All keep the state's tree, the rank copies, and what each tensor's record says of the job that saved it.
"""

import contextlib
import math
from collections.abc import Iterator

from msgspec.structs import replace

from zckpt.engine.chunks.source import Source, read_manifest
from zckpt.engine.chunks.writer import Encoding, pack_batches, write_part
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.save.commit import Draft, check_rank_values, draft_manifest, write_arrays, write_checkpoint
from zckpt.engine.saved.state import SavedBuffer
from zckpt.engine.tools.transfer import (
    Contents,
    Transfer,
    chunks_by_writer,
    documents_of,
    files_of,
    size_of,
    threads_between,
)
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
from zckpt.format.manifest import Manifest, PartInfo
from zckpt.format.names import chunk_key, pack_key, part_key
from zckpt.format.ranks import RankList
from zckpt.format.sealing import FORMAT_VERSION, rerooted
from zckpt.format.values import Node
from zckpt.plan.authorship import Placed, Tables, build_tables
from zckpt.plan.boxes import whole
from zckpt.plan.ownership import whole_layout
from zckpt.plan.resplit import Target, resplit_all
from zckpt.storage.base import Sink, Storage
from zckpt.threads import run_all

# Each thread that rechunks also holds what it has read of the old chunks.
_MAX_WRITING_THREADS = 4


def is_same_checkpoint(one: Source, other: Source) -> bool:
    """Whether the manifests agree on everything but where the files lie. They hold the digests of all the rest."""
    return one.raw == other.raw or rerooted(one.raw, "") == rerooted(other.raw, "")


def copy(
    source: Source,
    destination: Storage,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
    base: Storage | None = None,
) -> None:
    """Copy and verify. An interrupted copy leaves its files out of sight, and the same call takes them up again.

    Files that `base` has too, under whatever name, are taken from there.
    """
    manifest = source.manifest
    resume_id = attempt_id_for_copy(source, destination, overwrite=overwrite, progress=progress)
    if resume_id is None:
        return

    def fill(sink: Sink) -> tuple[PartInfo, ...]:
        transfer = Transfer(source, destination, sink, progress)
        share = transfer.sharing_with(base) if base else None

        def shortcut(file: str, contents: Contents) -> bool:
            return transfer.adopt(file, contents) or (share is not None and share(file, contents))

        transfer.carry_over(files_of(source), shortcut)
        run_all(transfer.copy_part, [part.rank for part in manifest.parts], transfer.threads)
        transfer.write_documents(manifest)
        return manifest.parts

    write_checkpoint(destination, Draft.of_copy(manifest, source.raw), fill, overwrite=overwrite, resume_id=resume_id)


def attempt_id_for_copy(
    source: Source, destination: Storage, *, overwrite: bool, progress: Progress | None = None
) -> str | None:
    """The id under which an interrupted copy is taken up. None if the destination is a good copy already."""
    try:
        old = Source.open(destination)
    except (CheckpointNotFoundError, CorruptCheckpointError, UnsupportedVersionError):
        old = None
    if old and is_same_checkpoint(source, old):
        report = verify(destination, progress=progress)
        if report.ok:
            return None
        if not overwrite:
            raise CheckpointExistsError(
                f"{destination.url} holds a copy of this checkpoint that does not verify. Pass overwrite=True to "
                f"replace it. {report.problems[0]}"
            )
    # With the old manifest in it: after an interrupted swap, the attempt's folder holds the old checkpoint.
    return sha256(source.raw + (old.raw if old else b""))[:32]


def repack(
    source: Source, destination: Storage, *, packed: bool, overwrite: bool = False, progress: Progress | None = None
) -> None:
    """The same chunks, digests and ownership, in packs or in a file each."""
    old = source.manifest
    new = _derived(old, Tables(old.tensors, old.layouts, old.writers), old.world_size, packed=packed)
    values = _values_by_rank(source)
    draft = Draft.checked(new, {rank: check_rank_values(own, new.tensors) for rank, own in values.items()})

    def fill(sink: Sink) -> tuple[PartInfo, ...]:
        transfer = Transfer(source, destination, sink, progress)
        files_by_rank = {rank: _new_files(new, rank, chunks) for rank, chunks in chunks_by_writer(source).items()}
        transfer.carry_over({file: contents for files in files_by_rank.values() for file, contents in files.items()})
        transfer.write_documents(new)

        def write_index(rank: int) -> PartInfo | None:
            return write_part(sink, rank, _new_entries(new, files_by_rank[rank]), values[rank])

        return tuple(part for part in run_all(write_index, list(files_by_rank), transfer.threads) if part)

    write_checkpoint(destination, draft, fill, overwrite=overwrite)


def _new_files(manifest: Manifest, rank: int, chunks: Contents) -> dict[str, Contents]:
    if not manifest.packed:
        return {chunk_key(manifest.tensors[chunk.name].path, chunk.entry.chunk): [chunk] for chunk in chunks}
    batches = pack_batches([chunk.entry.length for chunk in chunks], threads=4)
    return {pack_key(rank, number): chunks[batch.start : batch.stop] for number, batch in enumerate(batches)}


def _new_entries(manifest: Manifest, files: dict[str, Contents]) -> Iterator[tuple[str, Entry]]:
    """Each chunk's entry for its new place, with the path of its array."""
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
    """The same state, owned by the target's ranks. With `rechunk`, as those ranks would have written it."""
    old = source.manifest
    layouts = resplit_all(old, target) | _layouts_of_copies(old, target.world_size)
    if rechunk:
        _rechunk(source, destination, layouts, target.world_size, overwrite, progress)
        return
    new = replace(_derived(old, _with_layouts(old, layouts), target.world_size, packed=old.packed), parts=old.parts)

    def fill(sink: Sink) -> tuple[PartInfo, ...]:
        _link_files(Transfer(source, destination, sink, progress))
        return old.parts

    write_checkpoint(destination, Draft.checked(new), fill, overwrite=overwrite)


def _layouts_of_copies(manifest: Manifest, world_size: int) -> dict[str, Layout]:
    """A rank's copy is not a piece of anything, and stays whole."""
    by_path: dict[str, Layout] = {}
    for entry in manifest.rank_copies.values():
        for held in entry.held[1:]:
            info = manifest.tensors[held.tensor]
            by_path[info.path] = whole_layout(info.shape, [RankList(held.ranks)[0] % world_size])
    return {name: by_path[info.path] for name, info in manifest.tensors.items() if info.path in by_path}


def _with_layouts(manifest: Manifest, layouts: dict[str, Layout]) -> Tables:
    """The manifest's tables with other layouts. Each layout object is hashed once, since that can take long."""
    distinct = {id(layout): layout for layout in layouts.values()}
    numbers: dict[Layout, int] = {}
    number_by_id = {key: numbers.setdefault(layout, len(numbers)) for key, layout in distinct.items()}
    tensors = {name: replace(info, layout=number_by_id[id(layouts[name])]) for name, info in manifest.tensors.items()}
    return Tables(tensors, tuple(numbers), manifest.writers)


def _link_files(transfer: Transfer) -> None:
    """Only files that cannot be linked are copied. Small ones are linked too, since a link needs no fsync."""
    source, sink, manifest = transfer.source, transfer.sink, transfer.source.manifest
    documents = documents_of(manifest)
    is_local = not (source.storage.remote or transfer.destination.remote)

    def link(file: str) -> bool:
        return sink.link(file, source.storage, manifest.key(file))

    def link_chunks(file: str, contents: Contents) -> bool:
        source.require_length(file, size_of(contents), contents[-1].name)
        return link(file)

    def link_part(rank: int) -> None:
        if not link(part_key(rank)):
            transfer.copy_part(rank)

    def link_document(file: str) -> None:
        expected = documents[file]
        with contextlib.suppress(OSError):  # no digest covers it, and it can be made anew
            if is_local and source.storage.read(manifest.key(file), len(expected)) == expected and link(file):
                return
        sink.write(file, [expected])

    transfer.carry_over(files_of(source), link_chunks)
    run_all(link_part, [part.rank for part in manifest.parts], transfer.threads)
    run_all(link_document, list(documents), transfer.threads)
    # Links are made by name and not read, so they would be another checkpoint's if one had taken this one's place.
    _, raw_now = read_manifest(source.storage)
    if raw_now != source.raw:
        raise CheckpointNotFoundError(
            f"The checkpoint at {source.storage.url} was replaced while it was being resharded. Run it again."
        )


def _rechunk(
    source: Source,
    destination: Storage,
    layouts: dict[str, Layout],
    world_size: int,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    old = source.manifest
    arrays = old.arrays()
    for name, info in arrays.items():
        source.require_backing(name, [whole(info.shape)], info.nbytes)
    new = _derived(old, _replanned(old, layouts), world_size, packed=old.packed)
    buffers = {new.tensors[name]: SavedBuffer(source, name) for name in arrays}
    meter = Meter(sum(math.prod(info.grid) * info.chunk_bytes for info in buffers), progress)
    threads = min(_MAX_WRITING_THREADS, threads_between(source, destination))
    write_arrays(
        destination, new, buffers, _values_by_rank(source), overwrite=overwrite, threads=threads, on_written=meter.add
    )


def _replanned(manifest: Manifest, layouts: dict[str, Layout]) -> Tables:
    """Tables with chunks and writers for the new layouts. All else in a record stays, and so do the ties."""
    arrays = manifest.arrays()
    # The keys only serve to make paths, which are not used.
    placed = [Placed(name, (str(at),), info.dtype, layouts[name]) for at, (name, info) in enumerate(arrays.items())]
    planned = build_tables(placed, Encoding(manifest.compression).chunk_sizes)
    by_path = {}
    for name, old in arrays.items():
        new = planned.tensors[name]
        by_path[old.path] = replace(old, chunks=new.chunks, layout=new.layout, writers=new.writers)
    tensors = {name: by_path[info.path] for name, info in manifest.tensors.items()}
    return Tables(tensors, planned.layouts, planned.writers)


def _values_by_rank(source: Source) -> dict[int, dict[str, Node]]:
    ranks = [part.rank for part in source.manifest.parts]
    source.load_parts(dict.fromkeys(ranks, "the index"))
    return {rank: source.rank_values(rank, "the index") for rank in ranks}


def _derived(old: Manifest, tables: Tables, world_size: int, *, packed: bool) -> Manifest:
    """The draft of another checkpoint with the same state."""
    encoding = Encoding(old.compression, packed, old.block_size)
    new = draft_manifest(tables, encoding, world_size=world_size, step=old.step, metadata=old.metadata, state=old.state)
    # A 1.0 checkpoint stays one: that its records lack `order` or `placements` says nothing about its tensors.
    version = "1.0" if old.format_version == "1.0" else FORMAT_VERSION
    return replace(new, format_version=version, rank_copies=old.rank_copies)
