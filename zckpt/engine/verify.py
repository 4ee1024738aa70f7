"""Check a whole checkpoint, and report all damage instead of raising the first."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from zckpt.engine.fetch import inflate, read_stored, whole_chunk
from zckpt.engine.source import Source
from zckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from zckpt.format import zarr_metadata
from zckpt.format.index import Entry, decode_entries
from zckpt.format.manifest import malformed
from zckpt.format.names import ZARR_JSON, part_key
from zckpt.storage.base import Storage, WrongSizeError
from zckpt.threads import run_all

#: Hears of bytes done and bytes in all. It may be called from several threads.
Progress = Callable[[int, int], None]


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


class Meter:
    """Adds up work for a Progress."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress = total, progress
        self._done = 0
        self._lock = threading.Lock()

    def add(self, nbytes: int) -> None:
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)


def all_entries(source: Source, name: str) -> Iterator[tuple[int, Entry]]:
    """Each chunk of a tensor, with its writer."""
    info = source.manifest.tensors[name]
    for index in itertools.product(*map(range, info.grid)) if all(info.grid) else ():
        writer = source.writer(info, index)
        yield writer, source.entry(name, index, writer)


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
        meter = Meter(total, progress)
        run_all(
            lambda one: audit.chunk(*one, meter), [one for one in entries if one[1].file in present], source.threads
        )
    audit.documents()
    return VerifyReport(path=storage.url, problems=sorted(audit.problems), chunks=len(entries), bytes=total)


class _Audit:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.problems: set[str] = set()

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointNotFoundError:
            raise  # removed meanwhile: that is no damage
        except CheckpointError as error:
            self.problems.add(str(error))

    def index(self) -> list[tuple[str, Entry]]:
        source, manifest = self._source, self._source.manifest
        arrays = manifest.arrays()
        first_need = {
            runs[0][0]: name for name, info in reversed(arrays.items()) if (runs := manifest.writers[info.writers])
        }
        intact = set()

        def read_part(rank: int) -> None:
            with self._noting():
                source.part(rank, first_need.get(rank, f"the chunks and values of rank {rank}"))
                intact.add(rank)

        ranks = [part.rank for part in manifest.parts]
        run_all(read_part, ranks, source.threads)
        entries = []
        for name, info in arrays.items():
            with self._noting():
                if len(intact) == len(ranks):
                    entries += [(name, entry) for _, entry in all_entries(source, name)]
                    continue
                # Go by what the intact parts list: a damaged one has been reported once already.
                for rank in sorted(intact):
                    with malformed(source.url(part_key(rank))):
                        listed = decode_entries(source.part(rank, name), info, manifest)
                    entries += [(name, entry) for entry in listed.values()]
        return entries

    def sizes(self, entries: list[tuple[str, Entry]]) -> set[str]:
        """The files that are long enough to be read."""
        source = self._source
        ends = {
            entry.file: (entry.offset + entry.length, name)
            for name, entry in sorted(entries, key=lambda one: one[1].offset)
        }
        present = set()

        def measure(file: str) -> None:
            end, name = ends[file]
            with self._noting(), source.reading(file, name) as key:
                if (size := source.storage.size(key)) >= end:
                    present.add(file)
                if size != end:
                    raise WrongSizeError(f"it has {size} bytes, and should have {end}")

        run_all(measure, list(ends), source.threads)
        return present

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
        return found == expected or len({msgspec.json.encode(one, order="sorted") for one in parsed}) == 1
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return False
