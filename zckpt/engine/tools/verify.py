"""Check a whole checkpoint, and report all damage instead of raising the first.

The checks follow the hash tree down: the manifest, the index parts, the sizes of the files that those list, and the
bytes of each chunk. Last come the `zarr.json` documents and the values. What lies below a damaged file cannot be
checked, and is not reported a second time.
"""

import codecs
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from zckpt.engine.chunks.fetch import inflate, read_stored, whole_chunk
from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Meter, Progress
from zckpt.engine.reader.display import natural_key
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from zckpt.format import zarr_metadata
from zckpt.format.index import Entry, Part
from zckpt.format.names import MANIFEST, ZARR_JSON, part_key
from zckpt.format.object_types import require_buildable
from zckpt.format.ranks import RankList
from zckpt.format.sealing import malformed
from zckpt.format.values import canonical
from zckpt.plan.boxes import whole
from zckpt.storage.base import Storage, WrongSizeError
from zckpt.threads import run_all

MAX_DOCUMENT_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    """What `zckpt.verify` found. Damage is reported here, and not raised. A report is true if there is none.

    Attributes:
        path: The checkpoint's folder or URL.
        problems: One sentence or two for each fault, naming its file and its tensor.
        chunks: The number of chunks that the intact index parts list.
        bytes: The stored size of those chunks.

    Example:
        report = zckpt.verify("ckpt")
        if not report.ok:
            sys.exit("\\n".join(report.problems))
    """

    path: str
    problems: list[str]
    chunks: int
    bytes: int

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


class _Chunk(NamedTuple):
    tensor: str
    entry: Entry

    @property
    def end(self) -> int:
        """Where it ends in its file."""
        return self.entry.offset + self.entry.length


def verify(storage: Storage, *, quick: bool = False, progress: Progress | None = None) -> VerifyReport:
    """Check the checkpoint in `storage`; with `quick`, all but the bytes of its chunks.

    Raises CheckpointNotFoundError if there is none, or if it is removed meanwhile.
    """
    try:
        source = Source.open(storage)
    except CorruptCheckpointError as error:
        return VerifyReport(path=storage.url, problems=[str(error)], chunks=0, bytes=0)
    return verify_source(source, quick=quick, progress=progress)


def verify_source(source: Source, *, quick: bool = False, progress: Progress | None = None) -> VerifyReport:
    """As `verify`, for a checkpoint whose manifest has been read."""
    checks = _Checks(source)
    listed = checks.check_index()
    present = checks.check_sizes(listed, is_index_whole=not checks.problems)
    if not quick:
        checks.check_bytes(present, progress)
    checks.check_zarr_documents()
    checks.check_values()
    return VerifyReport(
        path=source.url,
        problems=sorted(checks.problems, key=natural_key),
        chunks=len(listed),
        bytes=sum(chunk.entry.length for chunk in listed),
    )


class _Checks:
    """The steps of `verify`. Each adds what it finds to `problems`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._arrays = source.manifest.arrays()
        self._intact_parts: dict[int, Part] = {}
        self.problems: set[str] = set()

    @contextlib.contextmanager
    def _recording_problems(self) -> Iterator[None]:
        try:
            yield
        except CheckpointNotFoundError:
            raise  # removed meanwhile: that is no damage
        except CheckpointError as error:
            self.problems.add(str(error))

    def check_index(self) -> list[_Chunk]:
        """Returns the chunks that the intact parts list, so that work follows the files and not the manifest's word."""
        source = self._source
        name_by_path = {info.path: name for name, info in self._arrays.items()}
        found: dict[str, list[Entry]] = {name: [] for name in self._arrays}

        def check_part(rank: int) -> None:
            with self._recording_problems():
                self._intact_parts[rank] = self._read_part(rank)
                for path in self._intact_parts[rank].arrays:
                    if path in name_by_path:
                        name = name_by_path[path]
                        found[name].extend(self._entries_written_by(rank, name))

        run_all(check_part, [part.rank for part in source.manifest.parts], source.threads)
        if not self.problems:  # else a gap has been reported already, as its damaged part
            for name, info in self._arrays.items():
                if len(found[name]) < math.prod(info.grid):
                    with self._recording_problems():
                        source.require_backing(name, [whole(info.shape)], 0)  # names the first chunk that is lacking
        return [_Chunk(name, entry) for name, entries in found.items() for entry in entries]

    def _read_part(self, rank: int) -> Part:
        source = self._source
        needed_for = f"the values of rank {rank}"
        with contextlib.suppress(CorruptCheckpointError):
            return source.part(rank, needed_for)
        # Fail again, now naming a tensor that the part is needed for. Finding one is too slow to do beforehand.
        lists_with_rank = {number for number, runs in enumerate(source.manifest.writers) if rank in RankList(runs)}
        names = (name for name, info in source.manifest.tensors.items() if info.writers in lists_with_rank)
        return source.part(rank, next(names, needed_for))

    def _entries_written_by(self, rank: int, name: str) -> list[Entry]:
        """What a rank's part lists of a tensor. Readers never see an entry for another writer's chunk."""
        info = self._arrays[name]
        with self._recording_problems():
            listed = self._source.listed(rank, name).values()
            return [entry for entry in listed if self._source.writer(info, entry.chunk) == rank]
        return []

    def check_sizes(self, chunks: list[_Chunk], *, is_index_whole: bool) -> list[_Chunk]:
        """Returns the chunks whose files are long enough to hold them."""
        by_file: defaultdict[str, list[_Chunk]] = defaultdict(list)
        for chunk in sorted(chunks, key=lambda chunk: chunk.entry.offset):
            by_file[chunk.entry.file].append(chunk)

        def check_file(file: str) -> list[_Chunk]:
            return self._check_size(file, by_file[file], is_index_whole)

        return [chunk for present in run_all(check_file, list(by_file), self._source.threads) for chunk in present]

    def _check_size(self, file: str, chunks: list[_Chunk], is_index_whole: bool) -> list[_Chunk]:
        source = self._source
        expected = max(chunk.end for chunk in chunks)
        try:
            size = source.storage.size(source.manifest.key(file))
            fault: OSError = WrongSizeError(f"it has {size} bytes, and should have {expected}")
        except OSError as error:
            size = 0
            fault = error

        affected = {chunk.tensor for chunk in chunks if chunk.end > size}
        # A pack may hold further chunks, which a damaged part lists.
        knows_all_chunks = is_index_whole or not source.manifest.packed
        if size > expected and knows_all_chunks:
            affected.add(chunks[-1].tensor)
        for name in affected:
            with self._recording_problems(), source.reading(file, name):  # which words the problem
                raise fault.with_traceback(None)

        if is_index_whole:
            with self._recording_problems():
                source.require_end_to_end(file, chunks)
        return [chunk for chunk in chunks if chunk.end <= size]

    def check_bytes(self, chunks: list[_Chunk], progress: Progress | None) -> None:
        """Check both digests of every block, and that compressed chunks inflate."""
        source = self._source
        meter = Meter(sum(chunk.entry.length for chunk in chunks), progress)

        def check_chunk(chunk: _Chunk) -> None:
            with self._recording_problems():
                self._require_lower_case(chunk)
                for read in whole_chunk(source, chunk.tensor, chunk.entry):
                    data = read_stored(source, read, ("sha256", "xxh3"))
                    if source.manifest.compression:
                        inflate(source, read, data)
                    meter.add(len(data))

        run_all(check_chunk, chunks, source.threads)

    def _require_lower_case(self, chunk: _Chunk) -> None:
        """A digest in capitals would not match, and a writer's fault would be reported as damage to the chunk."""
        digests = "".join(chunk.entry.sha256 + chunk.entry.xxh3)
        if digests != digests.lower():
            with malformed(f"The index of {self._source.url_of(chunk.entry.file)}"):
                raise ValueError(f"the digests of {chunk.tensor!r} are not in lower-case hex")

    def check_zarr_documents(self) -> None:
        """No digest covers them, so each is compared with what the manifest implies."""
        source = self._source
        manifest = source.manifest
        name_by_file = {f"{info.path}/{ZARR_JSON}": name for name, info in self._arrays.items()}
        expected = zarr_metadata.documents(self._arrays.values(), manifest.compression, packed=manifest.packed)

        def check_document(file: str) -> None:
            name = name_by_file.get(file, "stock Zarr readers")
            with self._recording_problems(), source.reading(file, name) as key:
                if not is_same_json(source.storage.read(key, MAX_DOCUMENT_BYTES), expected[file]):
                    raise source.damage(file, "does not agree with the manifest, so stock readers would go wrong", name)

        run_all(check_document, list(expected), source.threads)

    def check_values(self) -> None:
        """Opening a file has shown that its nodes are well formed, but not that a date, say, is one."""
        source = self._source
        with self._recording_problems(), malformed(f"{source.url}/{MANIFEST}"):
            require_buildable(source.manifest.state)
            require_buildable(source.manifest.metadata)
        for rank, part in self._intact_parts.items():
            with self._recording_problems(), malformed(source.url_of(part_key(rank))):
                for node in part.values.values():
                    require_buildable(node)


def is_same_json(found: bytes, expected: bytes) -> bool:
    """Whatever an editor did to spacing and order, or if it added a byte order mark."""
    if found == expected:
        return True
    try:
        parsed = msgspec.json.decode(found.removeprefix(codecs.BOM_UTF8))
        return canonical(parsed) == canonical(msgspec.json.decode(expected))
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return False
