"""After a restore, make the step's copies whole again, so that another loss before the next save does not take it.

In the background each node checks all that it holds of the step, since the restore has read only one copy of each
block. It then fetches the files that are damaged, and those that it is to hold in the place of a node that is gone.
They come through a `TierSource`, and so from any mix of the other copies, checked by SHA-256.

A file appears by a rename once it is durable, and a writer's index part only after its other files. So a repair may
be stopped or killed at any moment. A process has one repair at a time, as it has one channel for them.
"""

import contextlib
import functools
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator

from zckpt.engine.chunks.fetch import Read, threads_for, whole_chunk
from zckpt.engine.chunks.reuse.files import file_matches
from zckpt.engine.chunks.source import Source
from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import log
from zckpt.engine.save.planning import documents_of_writer
from zckpt.engine.save.unseen import new_thread, try_to_start, warn_without_raising
from zckpt.engine.tier.restoring.courier import Courier
from zckpt.engine.tier.restoring.holdings import holds_another
from zckpt.engine.tier.restoring.opening import Copies
from zckpt.engine.tier.restoring.source import TierSource, batches
from zckpt.engine.tools.transfer import files_of_writer
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.digests import Bytes
from zckpt.format.index import Entry
from zckpt.format.manifest import Manifest
from zckpt.format.names import MANIFEST, part_key
from zckpt.plan.authorship import Tables
from zckpt.plan.new_copies import place_new_copies
from zckpt.storage.base import Storage
from zckpt.storage.local import folders
from zckpt.threads import run_all

#: Makes the pieces of a file.
_Maker = Callable[[], Iterable[Bytes]]


def start_repair(team: Team, side_team: Team, copies: Copies, count: int) -> None:
    """On every rank: begin to give each of the step's files `count` intact copies. Only `side_team` stays in use."""
    with contextlib.ExitStack() as cleanup:
        source, courier = copies.open(team, side_team, cleanup)
        writers = _writers_of_node(copies, source, count)
        team.each("prepare the repair", lambda: _clear_the_way(copies, writers))
        repair = _Repair(copies, source, courier, writers, cleanup.pop_all())
    _running[:] = [repair]
    if not try_to_start(new_thread(repair.run)):
        repair.run()


def wait_for_repair(local: Storage | None = None) -> None:
    """Return once no rank is repairing in `local`, or else anywhere. A repair that fails only gives a warning."""
    for repair in _repairs_in(local):
        repair.ended.wait()


def stop_repair(local: Storage | None = None) -> None:
    """As `wait_for_repair`, but end it early on all ranks. The next restore of the step goes on where it ended."""
    for repair in _repairs_in(local):
        repair.stop()


def _repairs_in(local: Storage | None) -> list["_Repair"]:
    return [repair for repair in list(_running) if local is None or repair.local.url == local.url]


def reads_of(source: Source, chunks: Iterable[tuple[str, Entry]]) -> list[Read]:
    """Reads for all stored bytes of these chunks."""
    return [read for name, entry in chunks for read in whole_chunk(source, name, entry)]


def _documents_of(manifest: Manifest, writer: int) -> dict[str, bytes]:
    tables = Tables(manifest.tensors, manifest.layouts, manifest.writers)
    return documents_of_writer(tables, writer, Encoding(manifest.compression, manifest.packed))


def _writers_of_node(copies: Copies, source: Source, count: int) -> list[int]:
    """The saving ranks whose files this rank's node is to hold."""
    nodes, found = copies.nodes, copies.holdings.holders()
    holders = {part.rank: found.get(part.rank, []) for part in source.manifest.parts}
    return place_new_copies(holders, [node.machine for node in nodes.all], count)[nodes.number_of[nodes.rank]]


def _clear_the_way(copies: Copies, writers: list[int]) -> None:
    """Another checkpoint may lie under this step's name. It is not known to be this run's, so it is not deleted."""
    nodes = copies.nodes
    is_new_holder = bool(writers) and nodes.number_of[nodes.rank] not in copies.holdings.by_node
    if nodes.is_leader and is_new_holder and copies.folder.is_occupied():
        name = f"{os.path.basename(copies.folder.url)}.other-{secrets.token_hex(4)}"
        copies.folder.rename(name)
        warn_without_raising(
            f"{copies.folder.url} was not this run's step of that number. It was renamed to {name}, and takes space "
            "until you delete it."
        )


class _StoppedError(CheckpointError):
    """This rank was asked to end the repair."""


class _Repair:
    """One rank's part. The ranks of a node divide its writers among them."""

    def __init__(
        self, copies: Copies, source: TierSource, courier: Courier, writers: list[int], cleanup: contextlib.ExitStack
    ) -> None:
        self._copies, self._source, self._courier, self._cleanup = copies, source, courier, cleanup
        self._folder = copies.folder
        self.local = copies.folder.parent()
        ranks = copies.nodes.own.ranks
        self._writers = writers[ranks.index(copies.nodes.rank) :: len(ranks)]
        self._is_stopped = False
        self._problems: list[str] = []
        self._written = 0
        self.ended = threading.Event()

    def stop(self) -> None:
        self._is_stopped = True
        self._courier.leave()
        self.ended.wait()

    def run(self) -> None:
        try:
            with self._cleanup:
                try:
                    self._mend_all()
                except Exception as error:
                    if not (self._is_stopped or self._courier.was_left):
                        self._problems.append(str(error))
                self._courier.finish()
            self._report()
        finally:
            _running.clear()
            self.ended.set()

    def _report(self) -> None:
        step, node = self._source.manifest.step, self._copies.nodes.own.name
        if self._written:
            log.warning("Wrote %d files of step %s to %s, for lost or damaged copies.", self._written, step, node)
        if self._problems:
            warn_without_raising(
                f"The copies of step {step} on {node} could not be made whole, so until the next save it may not "
                f"survive the loss of another node. {self._problems[0]}"
            )

    def _mend_all(self) -> None:
        raw = self._source.raw
        if self._copies.nodes.is_leader and self._writers and not self._has(MANIFEST, raw):
            _require_same_step(self._folder, self._source.manifest.id)
            self._folder.put(MANIFEST, raw)
            self._written += 1
        for writer in self._writers:
            try:
                self._mend(writer)
            except CorruptCheckpointError as error:  # in what the restore did not ask for; the rest is worth keeping
                self._problems.append(str(error))

    def _mend(self, writer: int) -> None:
        source = self._source
        files = files_of_writer(source, writer)
        reads = {file: reads_of(source, chunks) for file, chunks in files.items()}
        threads = threads_for(source, [own[0] for own in reads.values()])
        are_intact = run_all(lambda file: self._is_intact(file, files[file]), list(files), threads)
        lacking = [file for file, is_intact in zip(files, are_intact, strict=True) if not is_intact]
        makers: dict[str, _Maker] = {file: functools.partial(self._pieces, reads[file]) for file in lacking}
        makers |= self._unless_there(_documents_of(source.manifest, writer))
        self._folder.require_space(sum(entry.length for file in lacking for _, entry in files[file]))
        self._write(makers, threads)
        self._write(self._unless_there({part_key(writer): source.part_bytes(writer, "the index")}), threads)

    def _is_intact(self, file: str, chunks: Iterable[tuple[str, Entry]]) -> bool:
        """By XXH3, which finds any accident and leaves the processor to the training."""
        self._check_for_stop()
        entries = [entry for _, entry in chunks]
        with contextlib.suppress(OSError):
            return file_matches(self._folder, file, entries, self._source.manifest, by_sha256=False)
        return False

    def _has(self, key: str, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            return self._folder.read(key, len(data)) == data
        return False

    def _unless_there(self, small_files: dict[str, bytes]) -> dict[str, _Maker]:
        lacking = {key: data for key, data in small_files.items() if not self._has(key, data)}
        return {key: functools.partial(list[Bytes], [data]) for key, data in lacking.items()}

    def _pieces(self, reads: list[Read]) -> Iterator[Bytes]:
        for batch in batches(reads):
            self._check_for_stop()
            yield from self._source.stored_bytes(batch)

    def _check_for_stop(self) -> None:
        if self._is_stopped or self._courier.was_left:
            raise _StoppedError

    def _write(self, makers: dict[str, _Maker], threads: int) -> None:
        if makers:
            _replace_files(self._folder, self._source.manifest.id, makers, threads)
            self._written += len(makers)


def _require_same_step(folder: Storage, checkpoint_id: str) -> None:
    """The job that repairs may be one that only reads, beside another that rolls back and saves the step anew."""
    if holds_another(folder, checkpoint_id):
        raise CheckpointError("Another job has saved a step of that number there meanwhile.")


def _replace_files(folder: Storage, checkpoint_id: str, makers: dict[str, _Maker], threads: int) -> None:
    """Write the files in an attempt that is never committed, and rename them from there into a step's folder.

    So a sweep finds what a killed repair leaves, and a damaged file serves its sound blocks until it is replaced.
    """
    scratch = folder.parent().child(f"repair-{secrets.token_hex(8)}")
    attempt = scratch.begin(secrets.token_hex(16), overwrite=False)
    try:
        with contextlib.closing(scratch.join(attempt.ticket)) as sink:
            run_all(lambda key: sink.write(key, makers[key]()), list(makers), threads)
            sink.finish()
        written = os.path.join(os.path.realpath(folder.parent().url), attempt.ticket)
        targets = {key: os.path.join(folder.url, key) for key in makers}
        _require_same_step(folder, checkpoint_id)
        for key, target in targets.items():
            folders.make_folders(os.path.dirname(target))
            folders.rename(os.path.join(written, key), target)
        run_all(folders.make_durable, list({os.path.dirname(target) for target in targets.values()}), threads)
    finally:
        attempt.abort()


#: The repair that is under way, if there is one. A forked child has none.
_running: list[_Repair] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
