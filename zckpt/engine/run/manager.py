"""A run's checkpoints: saving, rotation and recovery, in step on all ranks."""

import contextlib
import logging
import signal
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Literal, Self

from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.load.protocol import Load, LoadRequest
from zckpt.engine.load.renaming import Rename
from zckpt.engine.load.selection import Globs
from zckpt.engine.ranks.team import Team, as_checkpoint_error, require_same, sendable
from zckpt.engine.results import LoadReport, SaveResult, log, warn
from zckpt.engine.run.directory import Run
from zckpt.engine.run.mirror import Mirror
from zckpt.engine.run.retention import Retention
from zckpt.engine.run.schedule import Schedule
from zckpt.engine.save import background as lane
from zckpt.engine.save.protocol import SaveRequest, check_step
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
)
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.base import Storage


class Manager:
    """Every rank makes the same calls, except `steps`, which any may call alone."""

    #: Set by the public subclass, since the engine does not know torch.
    _runtime: Callable[[], Runtime] = Runtime

    def __init__(
        self,
        directory: Path,
        keep: int | None = 3,
        *,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best: Literal["min", "max"] = "min",
        every_steps: int | None = None,
        every_seconds: float | None = None,
        save_on_sigterm: bool = False,
        background: bool = True,
        mirror: Path | None = None,
        compression: Literal["zstd", "lz4"] | None = None,
        packed: bool = False,
        replicas: Literal["compare", "lowest"] = "compare",
        group: Any = None,
        timeout: float | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._retention = Retention(keep, keep_every, keep_best, best)
        self._encoding = Encoding(compression, packed)
        self._run = Run(locate(directory, storage_options))
        self._mirror = None
        if mirror is not None:
            self._mirror = Mirror(self._run, Run(locate(mirror, storage_options)), self._retention)
            if self._mirror.run.directory.url == self._run.directory.url:
                raise UsageError(f"The mirror is the directory itself, {self._run.directory.url}. Choose another.")
        self._runs = [self._run, self._mirror.run] if self._mirror else [self._run]
        self._background, self._replicas, self._group, self._timeout = background, replicas, group, timeout
        self._result: Callable[[], SaveResult | None] = lambda: None
        #: The step of the last save that was started, and of the last restore if no save came after it.
        self._saved: int | None = None
        self._restored: int | None = None
        self._schedule = Schedule(every_steps, every_seconds, save_on_sigterm)  # last, since it takes SIGTERM over
        #: True on every rank once a SIGTERM to any of them has led to a committed save.
        self.should_stop = False
        #: The report of the last `restore`.
        self.report: LoadReport | None = None

    def _team(self, channel: str = "main") -> Team:
        return Team(type(self)._runtime().communicator(self._group, self._timeout, channel))

    def steps(self) -> list[int]:
        """The steps that are committed in the directory or its mirror, ascending."""
        try:
            return sorted({step for run in self._runs for step in run.steps()})
        except OSError as error:
            raise as_checkpoint_error(error, "list the steps") from error

    def save(
        self, step: int, state: dict[Any, Any], *, metadata: Mapping[Any, Any] | None = None, force: bool = False
    ) -> bool:
        """Save, unless an interval was set and has not passed. Returns whether it did.

        A step is saved once. The one just restored is skipped, as is the one just saved if the manager has an interval
        or a SIGTERM is the reason; any other step that is not newer than all raises CheckpointExistsError.
        """
        # On a channel of its own, since a background save may be using the main one.
        is_due, is_last = self._schedule.decide(step, lambda: self._team("schedule"))
        if not is_last:
            return (is_due or force) and self._save(step, state, metadata, insist=force, is_last=False)
        earlier = None
        try:
            lane.raise_unseen()
        except CheckpointError as error:  # which must not cost the job its last chance
            earlier = error
        try:
            did_save = self._save(step, state, metadata, insist=True, is_last=True)
            self.should_stop, self._schedule.is_signalled = True, False
        except CheckpointError as error:
            if earlier:
                error.add_note(f"The save before also failed: {earlier}")
            raise
        if earlier:
            earlier.add_note(f"Step {step} was then saved, because of a SIGTERM.")
            raise earlier
        return did_save

    def _is_repeat(self, step: int, *, insist: bool, is_last: bool) -> bool:
        """The same on all ranks: it never depends on how far a background save has come."""
        has_interval = self._schedule.has_interval
        if step == self._saved and insist:
            self._settle()
        if step != self._restored and not (step == self._saved and (has_interval or is_last)):
            return False
        level = logging.DEBUG if has_interval or is_last else logging.WARNING
        log.log(level, "%s exists, so step %d is not saved again", self._run.at(step).url, step)
        return True

    def _save(self, step: int, state: Any, metadata: Any, *, insist: bool, is_last: bool) -> bool:
        number = None
        with contextlib.suppress(UsageError):  # raised below, on all ranks
            number = check_step(step)
        if number is not None and self._is_repeat(number, insist=insist, is_last=is_last):
            return False
        before, self._saved = self._saved, None

        def check_destination() -> None:
            # While the steps ascend, the listing can wait for `_make_room`, and stays out of the pause.
            if before is None or int(step) <= before:
                self._require_newest(self._run, int(step))
                with contextlib.suppress(OSError):  # a mirror that is down does not stop a save
                    for run in self._runs[1:]:
                        self._require_newest(run, int(step))

        def precondition() -> None:
            check_step(step)
            self._retention.score(metadata if isinstance(metadata, Mapping) else {})
            if self._mirror and not is_last:  # then `close` raises it, with the last step safe
                self._mirror.raise_unseen()

        request = SaveRequest(
            path=self._run.directory if number is None else self._run.at(number),
            state=state,
            step=step,
            metadata=metadata,
            compression=self._encoding.compression,
            packed=self._encoding.packed,
            replicas=self._replicas,
            precondition=precondition,
            check_destination=check_destination,
            make_room=lambda storage, need: self._make_room(int(step), storage, need),
            after_commit=lambda: self._after_commit(int(step)),
        )
        runtime = type(self)._runtime()
        communicator = runtime.communicator(self._group, self._timeout)
        if self._background and not is_last:
            pending = lane.async_save(runtime, communicator, request)
            self._result = lambda: None if pending.exception() else pending.result()
        else:
            self._result = lambda: None
            result = lane.save(runtime, communicator, request)
            self._result = lambda: result
        self._schedule.restart_clock()
        self._saved, self._restored = number, None
        return True

    @staticmethod
    def _require_newest(run: Run, step: int) -> None:
        if steps := run.steps(step):
            raise CheckpointExistsError(
                f"Cannot save step {step}: {run.directory.url} already has step {steps[-1]}. To continue that "
                "run call restore() first; to go back call rollback(step); for a new run use a new directory."
            )

    def _make_room(self, step: int, storage: Storage, need: int) -> None:
        self._require_newest(self._run, step)
        self._run.directory.sweep()
        doomed = self._run.doomed(self._retention, incoming=1)
        if (free := storage.free_bytes()) is not None and need > free:
            storage.require_space(need, sum(self._run.at(old).reclaimable_bytes() for old in doomed))
        for old in doomed:
            if self._mirror:
                self._mirror.wait(old)
            self._run.remove(old)

    def _after_commit(self, step: int) -> None:
        self._run.trusted.add(step)
        self._run.rotate(self._retention, self._mirror.wait if self._mirror else lambda _: None)
        if self._mirror:
            self._mirror.start(step)

    def wait(self) -> SaveResult | None:
        """Wait until the last save is committed and mirrored, and return its figures. Raises what it raised."""
        self._settle()
        if mirror := self._mirror:
            self._team().vote("wait for the mirror", mirror.finish)
        return self._result()

    def _settle(self) -> None:
        try:
            lane.raise_unseen()
        finally:
            if not lane.is_busy() and self._result() is None:
                self._saved = None  # it failed, and may be tried again

    def restore(
        self,
        state: dict[Any, Any],
        reshard: bool = False,
        *,
        step: int | None = None,
        strict: bool = True,
        include: Globs | None = None,
        exclude: Globs | None = None,
        rename: Rename | None = None,
        cast: Globs | bool = False,
        pad: Globs | bool = False,
    ) -> int | None:
        """Load the newest checkpoint that verifies, or just `step`. Returns its step; None if the run has none."""
        self.wait()
        self._saved = self._restored = None
        team = self._team()
        candidates = team.vote("list the steps", lambda: self._intent(step), self._candidates)
        options: dict[str, Any] = {"include": include, "exclude": exclude, "rename": rename, "cast": cast, "pad": pad}
        damaged: list[tuple[int, int, str]] = []
        for found, place in candidates:
            request = LoadRequest(
                path=self._runs[place].at(found), state=state, reshard=reshard, strict=strict, **options
            )
            try:
                self.report = Load(team, type(self)._runtime().adapter(team.size), request).run()
            except CorruptCheckpointError as error:
                damaged.append((found, place, str(error)))
                continue
            # Only now: if nothing loads, the next restart must find the same checkpoints and fail the same way.
            team.vote("set aside", lambda: None, lambda _: self._set_aside(damaged))
            # What was left out was not verified, and rotation must check it before older steps go.
            if not (self.report.skipped or self.report.unexpected or self.report.mismatched or self.report.padded):
                self._runs[place].trusted.add(found)
            if self._mirror and place == 0 and team.rank == 0:
                self._mirror.catch_up(found)
            self._schedule.restart_clock()
            self._restored = found
            for bad, at, cause in damaged:
                warn(f"{self._runs[at].at(bad).url} is damaged, so {self.report.path} was restored. {cause}", 2)
            return int(found)
        if damaged:
            causes = "".join(f"\n  step {bad}: {cause}" for bad, _, cause in damaged)
            what, remedy = "No checkpoint", "Repair one, or move them away to start from scratch."
            if step is not None:
                what, remedy = f"No copy of step {step}", "Repair it, or restore another step."
            raise CorruptCheckpointError(f"{what} in {self._run.directory.url} can be loaded:{causes}\n{remedy}")
        return None

    def _intent(self, step: int | None) -> Any:
        urls = [sendable(run.directory.url) for run in self._runs]
        return urls, None if step is None else check_step(step)

    def _agreed_step(self, intents: list[Any]) -> int | None:
        require_same("the directory", [urls for urls, _ in intents])
        require_same("the step", steps := [step for _, step in intents])
        if steps[0] is not None and steps[0] not in (known := self.steps()):
            raise CheckpointNotFoundError(f"{self._run.directory.url} has no step {steps[0]}. It has {known}.")
        return None if steps[0] is None else int(steps[0])

    def _candidates(self, intents: list[Any]) -> list[tuple[int, int]]:
        """Each step with the run that has it: the newest first, and the directory before its mirror."""
        wanted = self._agreed_step(intents)
        self._run.directory.sweep()
        found = [
            (step, place) for place, run in enumerate(self._runs) for step in run.steps() if wanted in (None, step)
        ]
        for run in () if found else self._runs:
            run.require_unused()
        return sorted(found, key=lambda one: (-one[0], one[1]))

    def _set_aside(self, damaged: list[tuple[int, int, str]]) -> None:
        for step, place, _ in damaged:
            try:
                log.warning("Set a damaged checkpoint aside as %s", self._runs[place].set_aside(step, "corrupt"))
            except OSError as error:  # a read-only run can still be restored from
                log.warning("Could not set %s aside: %s", self._runs[place].at(step).url, error)

    def rollback(self, step: int) -> None:
        """Make `step` the newest. Later checkpoints are renamed out of the way, not deleted."""
        self.wait()

        def set_aside(intents: list[Any]) -> None:
            self._agreed_step(intents)
            later = [(one, place) for place, run in enumerate(self._runs) for one in run.steps(int(step) + 1)]
            for one, place in sorted(later, reverse=True):
                self._runs[place].set_aside(one, "rolled-back")

        self._team().vote("roll back", lambda: self._intent(check_step(step)), set_aside)
        self._saved, self._restored = (one if one == step else None for one in (self._saved, self._restored))

    def close(self) -> None:
        """Wait for the last save, free its buffers, and give SIGTERM back, along with one that no save answered."""
        try:
            self.wait()
        finally:
            self._release()
        if self._schedule.is_signalled and not self.should_stop:
            self._schedule.is_signalled = False
            signal.raise_signal(signal.SIGTERM)

    def _release(self) -> None:
        try:
            lane.release_memory()
        finally:
            self._schedule.give_sigterm_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
            return
        # Other ranks may not be here, so nothing is voted on; and the first error stays the one that is raised.
        try:
            lane.raise_unseen()
        except CheckpointError as second:
            if not isinstance(error, Exception | KeyboardInterrupt):  # the notes of a SystemExit are never shown
                raise
            error.add_note(f"The last background save also failed: {second}")
        finally:
            self._release()
