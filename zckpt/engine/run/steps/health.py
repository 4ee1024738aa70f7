"""What a process knows about one step of a run: whether it is intact, its score, and where its links lead.

Verifying reads every byte, so a verdict is remembered with a *fingerprint*, and holds until that changes. In a folder
the fingerprint covers the size and times of every file; on an object store, the manifest. Damage that leaves no such
trace shows only in a load, or to another process.
"""

import collections
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from zckpt.engine.chunks.fetch import fetch, whole_chunk
from zckpt.engine.chunks.source import Source, read_manifest
from zckpt.engine.progress import Progress
from zckpt.engine.reader.lazy_values import metadata_of
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.tools.verify import verify
from zckpt.errors import CheckpointError, CorruptCheckpointError, UsageError
from zckpt.format.names import MANIFEST
from zckpt.storage.base import Storage

_FOLDERS_SEARCHED_FOR_LINKS = 32


@dataclass(frozen=True)
class Fault:
    """Why a step cannot be relied on."""

    problem: str
    #: True if no load can succeed. False if storage failed, a newer zckpt is needed, or only stock readers are harmed.
    is_corrupt: bool = False


@dataclass(frozen=True)
class _Verdict:
    fingerprint: bytes
    #: Whether the chunks were read, and not just measured.
    is_full: bool
    fault: Fault | None


class Health:
    """One step, and what has been learned about it so far."""

    def __init__(self, storage: Storage, *, shares_files: bool = False) -> None:
        """With `shares_files`, other steps that come and go make and remove hard links to this one's files."""
        self._storage = storage
        self._shares_files = shares_files
        self._verdict: _Verdict | None = None
        #: The symbolic links among its files, when they were last looked for.
        self._inner_links: list[str] | None = None
        self._score: float | None = None
        #: The stamp of the manifest that the score was read from.
        self._scored_manifest: bytes | None = None

    def trust(self) -> None:
        """Take the step as intact, since this process has just written or loaded all of it."""
        with contextlib.suppress(CheckpointError, OSError):  # then it is verified when it matters
            self._verdict = _Verdict(self._fingerprint(), is_full=True, fault=None)

    def fault(self, *, in_full: bool, progress: Progress | None = None) -> Fault | None:
        """What is wrong with the step, if anything. Without `in_full`, any earlier pass will do."""
        verdict = self._verdict
        if verdict is not None and verdict.fault is None and not in_full:
            return None
        try:
            fingerprint = self._fingerprint()
            if verdict is not None and verdict.fingerprint == fingerprint and (verdict.is_full or verdict.fault):
                return verdict.fault
            fault = _find_fault(self._storage, in_full, progress)
        except (CheckpointError, OSError) as error:
            self._verdict = None  # it may be readable the next time
            return Fault(str(error), is_corrupt=isinstance(error, CorruptCheckpointError))
        self._verdict = _Verdict(fingerprint, in_full, fault)
        return fault

    def score(self, retention: Retention) -> float | None:
        """None also for a damaged manifest, or a metric that is no number. Raises if the step cannot be read."""
        if retention.keep_best is None:
            return None
        stamp = b"" if self._storage.remote else _stamp(os.path.join(self._storage.url, MANIFEST))
        if stamp != self._scored_manifest:
            try:
                self._score = retention.score(metadata_of(Source.open(self._storage)))
            except (CorruptCheckpointError, UsageError):
                self._score = None
            self._scored_manifest = stamp
        return self._score

    def linked_paths(self) -> set[str]:
        """The paths that must stay for the step's symbolic links to work: itself, or those among its files."""
        if self._storage.remote:
            return set()
        if self._inner_links is None:
            try:
                self._inner_links = _likely_links(self._storage.url)
            except OSError:
                self._inner_links = []
        paths: set[str] = set()
        for link in (self._storage.url, *self._inner_links):
            if os.path.islink(link):
                _trace(link, paths)
        return paths

    def has_hard_links(self) -> bool:
        """Whether any of the step's files is also in another folder."""
        if self._storage.remote:
            return False
        with contextlib.suppress(OSError):
            return any(entry.stat(follow_symlinks=False).st_nlink > 1 for entry in _files_under(self._storage.url))
        return False

    def _fingerprint(self) -> bytes:
        if self._storage.remote:
            _, manifest = read_manifest(self._storage)
            return xxhash.xxh3_128_digest(manifest)
        digest = xxhash.xxh3_128()
        links = []
        for entry in _files_under(self._storage.url):
            digest.update(os.fsencode(entry.path) + _stamp(entry.path, ignore_links=self._shares_files))
            if entry.is_symlink():
                links.append(entry.path)
        self._inner_links = links
        return digest.digest()


def _find_fault(storage: Storage, in_full: bool, progress: Progress | None) -> Fault | None:
    problems = verify(storage, quick=not in_full, progress=progress).problems
    if not problems:
        return None
    # `verify` also lists what is no reason to give a step up, such as a read that timed out.
    try:
        _read_as_a_load_would(storage)
    except CorruptCheckpointError:
        return Fault(problems[0], is_corrupt=True)
    return Fault(problems[0])


def _read_as_a_load_would(storage: Storage) -> None:
    source = Source.open(storage)
    source.load_parts({part.rank: f"the values of rank {part.rank}" for part in source.manifest.parts})
    reads = []
    for name in source.manifest.arrays():
        for _, entry in source.entries(name):
            reads.extend(whole_chunk(source, name, entry))
    fetch(source, reads, "sha256", copy=False)


def _files_under(folder: str) -> Iterator[os.DirEntry[str]]:
    """Files and symbolic links, in a fixed order."""
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _files_under(entry.path)
        else:
            yield entry


def _likely_links(folder: str) -> list[str]:
    """A run may keep thousands of large steps, so one is walked whole only if its uppermost folders have a link."""
    unvisited = collections.deque([folder])
    for _ in range(_FOLDERS_SEARCHED_FOR_LINKS):
        if not unvisited:
            break
        with os.scandir(unvisited.popleft()) as scan:
            entries = list(scan)
        if any(entry.is_symlink() for entry in entries):
            return [entry.path for entry in _files_under(folder) if entry.is_symlink()]
        unvisited.extend(sorted(entry.path for entry in entries if entry.is_dir()))
    return []


def _stamp(path: str, *, ignore_links: bool = False) -> bytes:
    """Changes whenever the file is written or replaced. So does its ctime, but also with each hard link."""
    try:
        status = os.stat(path)
    except OSError as error:
        return b"error %d" % (error.errno or 0)
    return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ino if ignore_links else status.st_ctime_ns)


def _trace(path: str, visited: set[str]) -> None:
    """Add every folder and link that is passed on the way to an absolute path, as the kernel resolves it."""
    here = os.sep
    for name in path.split(os.sep):
        entry = os.path.normpath(os.path.join(here, name))
        if entry not in visited:
            visited.add(entry)
            if os.path.islink(entry):
                _trace(os.path.join(here, os.readlink(entry)), visited)
        here = os.path.realpath(entry)
