"""Check a whole checkpoint, and report all damage instead of raising the first."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from zckpt.engine.chunks.fetch import inflate, read_stored, whole_chunk
from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Meter, Progress
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from zckpt.format import zarr_metadata
from zckpt.format.index import Entry, Part
from zckpt.format.names import ZARR_JSON
from zckpt.format.ranks import RankList
from zckpt.format.values import canonical
from zckpt.plan.boxes import whole
from zckpt.storage.base import Storage, WrongSizeError
from zckpt.threads import run_all


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    path: str
    #: One sentence or two for each fault, naming its file and its tensor.
    problems: list[str]
    #: The chunks that the intact index parts list, and their stored bytes.
    chunks: int
    bytes: int

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(storage: Storage, *, quick: bool = False, progress: Progress | None = None) -> VerifyReport:
    try:
        source = Source.open(storage)
    except CorruptCheckpointError as error:
        return VerifyReport(path=storage.url, problems=[str(error)], chunks=0, bytes=0)
    audit = _Audit(source)
    entries = audit.index()
    total = sum(entry.length for _, entry in entries)
    present = audit.sizes(entries)
    if not quick:
        meter = Meter(sum(entry.length for _, entry in present), progress)
        run_all(lambda one: audit.chunk(*one, meter), present, source.threads)
    audit.documents()
    return VerifyReport(path=storage.url, problems=sorted(audit.problems), chunks=len(entries), bytes=total)


class _Audit:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.problems: set[str] = set()
        self._is_index_whole = False

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointNotFoundError:
            raise  # removed meanwhile: that is no damage
        except CheckpointError as error:
            self.problems.add(str(error))

    def index(self) -> list[tuple[str, Entry]]:
        """Go by what the intact parts list, so that the work follows the files and not what the manifest claims."""
        source, manifest = self._source, self._source.manifest
        arrays = manifest.arrays()
        names = {info.path: name for name, info in arrays.items()}
        found: dict[str, list[Entry]] = {name: [] for name in arrays}

        def read_part(rank: int) -> None:
            with self._noting():
                for name in [names[path] for path in self._part(rank).arrays if path in names]:
                    with self._noting():
                        listed = source.listed(rank, name).items()
                        found[name].extend([one for at, one in listed if source.writer(arrays[name], at) == rank])

        run_all(read_part, [part.rank for part in manifest.parts], source.threads)
        if not self.problems:  # else a gap has been reported already, as its damaged part
            for name, info in arrays.items():
                if len(found[name]) < math.prod(info.grid):
                    with self._noting():
                        source.require_backing(name, [whole(info.shape)], 0)
        self._is_index_whole = not self.problems
        return [(name, entry) for name, entries in found.items() for entry in entries]

    def _part(self, rank: int) -> Part:
        """Finding a tensor that a part is needed for is slow, so that is left until the part has failed."""
        source, manifest = self._source, self._source.manifest
        purpose = f"the values of rank {rank}"
        with contextlib.suppress(CorruptCheckpointError):
            return source.part(rank, purpose)
        own = {number for number, runs in enumerate(manifest.writers) if rank in RankList(runs)}
        return source.part(
            rank, next((name for name, info in manifest.tensors.items() if info.writers in own), purpose)
        )

    def sizes(self, entries: list[tuple[str, Entry]]) -> list[tuple[str, Entry]]:
        """The chunks whose files are long enough to hold them."""
        files: defaultdict[str, list[tuple[str, Entry]]] = defaultdict(list)
        for name, entry in sorted(entries, key=lambda one: one[1].offset):
            files[entry.file].append((name, entry))
        measured = run_all(lambda file: self._measure(file, files[file]), list(files), self._source.threads)
        return [one for present in measured for one in present]

    def _measure(self, file: str, contents: list[tuple[str, Entry]]) -> list[tuple[str, Entry]]:
        source = self._source
        ends = [entry.offset + entry.length for _, entry in contents]
        try:
            size = source.storage.size(source.manifest.key(file))
            fault: OSError = WrongSizeError(f"it has {size} bytes, and should have {max(ends)}")
        except OSError as error:
            size, fault = 0, error
        harmed = {name for (name, _), end in zip(contents, ends, strict=True) if end > size}
        # In a pack, only a whole index accounts for every byte.
        if size > max(ends) and (self._is_index_whole or not source.manifest.packed):
            harmed.add(contents[-1][0])
        for name in harmed:
            with self._noting(), source.reading(file, name):
                raise fault.with_traceback(None)
        if self._is_index_whole:
            with self._noting():
                source.require_end_to_end(file, contents)
        return [one for one, end in zip(contents, ends, strict=True) if end <= size]

    def chunk(self, name: str, entry: Entry, meter: Meter) -> None:
        with self._noting():
            for read in whole_chunk(self._source, name, entry):
                data = read_stored(self._source, read, ("sha256", "xxh3"))
                if self._source.manifest.compression:
                    inflate(self._source, read, data)
                meter.add(len(data))

    def documents(self) -> None:
        source, manifest = self._source, self._source.manifest
        arrays = manifest.arrays()
        names = {f"{info.path}/{ZARR_JSON}": name for name, info in arrays.items()}
        expected = zarr_metadata.documents(arrays.values(), manifest.compression, packed=manifest.packed)

        def compare(file: str) -> None:
            name = names.get(file, "stock Zarr readers")
            with self._noting(), source.reading(file, name) as key:
                if not _same_json(source.storage.read(key, 1 << 20), expected[file]):
                    raise source.damage(file, "does not agree with the manifest, so stock readers would go wrong", name)

        run_all(compare, list(expected), source.threads)


def _same_json(found: bytes, expected: bytes) -> bool:
    try:
        parsed = (msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf")) for data in (found, expected))
        return found == expected or len({canonical(one) for one in parsed}) == 1
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return False
