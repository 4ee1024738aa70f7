"""An attempt that one process fills with the verified files of another checkpoint."""

import contextlib
import functools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from zckpt.engine.chunks.fetch import read_stored, whole_chunk
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding, new_manifest, write_documents
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.ranks.team import as_checkpoint_error
from zckpt.errors import CheckpointExistsError, CorruptCheckpointError
from zckpt.format import zarr_metadata
from zckpt.format.digests import sha256
from zckpt.format.index import Entry
from zckpt.format.manifest import Manifest, encode_manifest, rerooted
from zckpt.format.names import part_key
from zckpt.plan.authorship import Tables
from zckpt.storage.base import Sink, Storage, WrongSizeError
from zckpt.threads import run_all, thread_count

#: The chunks of one file, each with its tensor's name, in the order in which they lie there.
Contents: TypeAlias = list[tuple[str, Entry]]


def size_of(contents: Contents) -> int:
    return sum(entry.length for _, entry in contents)


def files_of(source: Source) -> dict[str, Contents]:
    source.load_parts({part.rank: "the index" for part in source.manifest.parts})
    files: defaultdict[str, Contents] = defaultdict(list)
    for name in source.manifest.arrays():
        for _, entry in source.entries(name):
            files[entry.file].append((name, entry))
    for file, contents in files.items():
        contents.sort(key=lambda one: one[1].offset)
        source.require_end_to_end(file, contents)
    return files


def documents_of(manifest: Manifest) -> dict[str, bytes]:
    return zarr_metadata.documents(manifest.arrays().values(), manifest.compression, packed=manifest.packed)


def derived(manifest: Manifest, tables: Tables | None = None, packed: bool | None = None, **changes: Any) -> Manifest:
    """The manifest of another checkpoint with the same state."""
    kept = {field: getattr(manifest, field) for field in ("world_size", "step", "metadata", "state", "parts")}
    return new_manifest(
        tables or Tables(manifest.tensors, manifest.layouts, manifest.writers),
        Encoding(manifest.compression, manifest.packed if packed is None else packed, manifest.block_size),
        **(kept | {"id": secrets.token_hex(16), "root": ""} | changes),
    )


class Transfer:
    def __init__(self, source: Source, destination: Storage, sink: Sink, progress: Progress | None) -> None:
        self.source, self.destination, self.sink = source, destination, sink
        self.threads = max(source.threads, thread_count(remote=destination.remote))
        self._progress = progress

    def meter(self, total: int) -> Meter:
        return Meter(total, self._progress)

    def write_documents(self, manifest: Manifest) -> None:
        write_documents(self.sink, documents_of(manifest), self.threads)

    def copy_part(self, rank: int) -> None:
        self.sink.write(part_key(rank), [self.source.part_bytes(rank, "the index")])

    def write_files(self, files: dict[str, Contents], meter: Meter) -> None:
        self.destination.require_space(sum(map(size_of, files.values())))
        run_all(lambda file: self.sink.write(file, self._stream(files[file], meter)), list(files), self.threads)

    def _stream(self, contents: Contents, meter: Meter) -> Iterator[memoryview]:
        for name, entry in contents:
            for read in whole_chunk(self.source, name, entry):
                yield read_stored(self.source, read, ("sha256", "xxh3"))
                meter.add(read.stop - read.start)

    def carry_over(self, files: dict[str, Contents], shortcut: Callable[[str, Contents], bool]) -> None:
        """Give the attempt these files. Those for which `shortcut` fails are read, checked and written."""
        meter = self.meter(sum(map(size_of, files.values())))

        def is_done(file: str) -> bool:
            if done := shortcut(file, files[file]):
                meter.add(size_of(files[file]))
            return done

        outcomes = run_all(is_done, list(files), self.threads)
        self.write_files({file: files[file] for file, done in zip(files, outcomes, strict=True) if not done}, meter)

    def adopt(self, file: str, contents: Contents) -> bool:
        """Keep what an interrupted run wrote, once its SHA-256 has shown it to be right."""
        return self.sink.adopt(file, size_of(contents), functools.partial(self._matches, contents))

    def _matches(self, contents: Contents, storage: Storage, key: str) -> bool:
        manifest = self.source.manifest
        blocks = [
            (entry.offset + start, entry.offset + min(start + step, entry.length), expected)
            for _, entry in contents
            for step in [entry.length if manifest.compression else manifest.block_size]
            for start, expected in zip(range(0, entry.length, step), entry.sha256, strict=True)
        ]
        with (
            contextlib.suppress(WrongSizeError, FileNotFoundError),
            storage.open(key, [block[:2] for block in blocks]) as read_into,
        ):
            for start, stop, expected in blocks:
                read_into(start, data := memoryview(bytearray(stop - start)))
                if sha256(data) != expected:
                    return False
            return True
        return False


def transfer(
    source: Source,
    destination: Storage,
    fill: Callable[[Transfer], Manifest],
    *,
    overwrite: bool,
    progress: Progress | None,
    resume_id: str | None = None,
) -> None:
    """Commit what `fill` writes. With `resume_id`, a failure leaves the files out of sight, for the next call."""
    try:
        attempt = destination.begin(resume_id or secrets.token_hex(16), overwrite=overwrite)
        keep_files = resume_id is not None
        try:
            with contextlib.closing(destination.join(attempt.ticket)) as sink:
                manifest = fill(Transfer(source, destination, sink, progress))
                sink.finish()
            if manifest is not source.manifest:
                attempt.commit(encode_manifest(msgspec.structs.replace(manifest, root=attempt.root)))
            else:
                attempt.commit(source.raw if attempt.root == manifest.root else rerooted(source.raw, attempt.root))
        except (CorruptCheckpointError, CheckpointExistsError):
            keep_files = False  # trying again would not help
            raise
        finally:
            attempt.abort(keep_files=keep_files)
    except OSError as error:
        raise as_checkpoint_error(error, f"write {destination.url}") from error
