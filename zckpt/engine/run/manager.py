"""The checkpoint manager: what each of its calls does, in the same order on all ranks.

| Question | Answered by |
|---|---|
| Is this step to be saved? | `schedule`, and `Manager._is_repeat` |
| What happens around a save? | `saving` |
| Which old steps go? | `planner` decides, `rotation` removes |
| Which step is loaded? | `restoring` |
| How do steps reach the mirror? | `mirror` |
"""

import logging
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Literal, Self

from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.derive.tree import Derive
from zckpt.engine.load.protocol import LoadRequest
from zckpt.engine.load.renaming import Rename
from zckpt.engine.load.selection import Globs
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.ranks.team import Team
from zckpt.engine.results import LoadReport, SaveResult, log, warn
from zckpt.engine.run.directory import Run
from zckpt.engine.run.mirror import Mirror
from zckpt.engine.run.restoring import Restore, all_steps, roll_back
from zckpt.engine.run.retention import Retention
from zckpt.engine.run.saving import Saver
from zckpt.engine.run.schedule import Schedule
from zckpt.engine.save.background import release_memory
from zckpt.engine.save.request import SaveRequest, check_step
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import CheckpointError, UsageError
from zckpt.storage import Path, StorageOptions, locate


class Manager:
    """`zckpt.CheckpointManager` without torch. Every rank makes the same calls; any may call `steps` alone."""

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
        incremental: bool = False,
    ) -> None:
        retention = Retention(keep, keep_every, keep_best, best)
        self._encoding = Encoding(compression, packed)
        self._replicas = replicas
        self._background = background
        self._group = group
        self._timeout = timeout
        self._run = Run(locate(directory, storage_options), is_incremental=incremental)
        #: The directory, and then its mirror.
        self._runs = [self._run]
        self._mirror: Mirror | None = None
        if mirror is not None:
            copies = Run(locate(mirror, storage_options), is_incremental=incremental)
            self._mirror = Mirror(self._run, copies, retention)
            if self._mirror.run.directory.url == self._run.directory.url:
                raise UsageError(f"The mirror is the directory itself, {self._run.directory.url}. Choose another.")
            self._runs.append(self._mirror.run)
        self._saver = Saver(self._run, self._mirror, retention)
        #: The step of the last restore, until the next save.
        self._restored_step: int | None = None
        self._schedule = Schedule(every_steps, every_seconds, save_on_sigterm)  # last, since it takes SIGTERM over
        #: True on every rank once a SIGTERM to any of them has led to a committed save.
        self.should_stop = False
        #: The report of the last `restore`.
        self.report: LoadReport | None = None

    def steps(self) -> list[int]:
        """The steps that are committed in the directory or its mirror, ascending, whether damaged or not.

        Raises:
            CheckpointError: The storage could not be listed.
        """
        try:
            return all_steps(self._runs)
        except OSError as error:
            raise as_checkpoint_error(error, "list the steps") from error

    def save(
        self,
        step: int,
        state: dict[Any, Any],
        *,
        metadata: Mapping[Any, Any] | None = None,
        force: bool = False,
        include: Globs | None = None,
        exclude: Globs | None = None,
    ) -> bool:
        """Save, unless an interval was set, has not passed, and `force` is false. Returns whether a save was started.

        A step is saved once. The one just restored is skipped, and so is the one just saved if the manager has an
        interval or a SIGTERM is the reason. `metadata`, `include` and `exclude` are as for `zckpt.save`.

        Raises:
            CheckpointExistsError: Any other step that is not newer than all.
            CheckpointError: As from `zckpt.save`; or the error of this manager's last background save or copy to the
                mirror, and then nothing is saved.
        """
        # On a channel of its own, since a background save may be using the main one.
        due = self._schedule.decide(step, lambda: self._team("schedule"))
        if not (due.on_schedule or due.on_sigterm or force):
            return False
        request = SaveRequest(
            path=self._run.directory,
            state=state,
            step=step,
            metadata=metadata,
            compression=self._encoding.compression,
            packed=self._encoding.packed,
            replicas=self._replicas,
            include=include,
            exclude=exclude,
        )
        if due.on_sigterm:
            return self._save_on_sigterm(request)
        return self._save(request, is_forced=force, is_last=False)

    def _save(self, request: SaveRequest, *, is_forced: bool, is_last: bool) -> bool:
        if self._is_repeat(request.step, is_forced=is_forced, is_last=is_last):
            return False
        runtime = type(self)._runtime()
        communicator = runtime.communicator(self._group, self._timeout)
        self._saver.save(runtime, communicator, request, wait=is_last or not self._background, is_last=is_last)
        self._schedule.restart_clock()
        self._restored_step = None
        return True

    def _save_on_sigterm(self, request: SaveRequest) -> bool:
        """This is the job's last chance, so an earlier save's error is raised only afterwards."""
        earlier_error = None
        try:
            self._saver.wait()
        except CheckpointError as error:
            earlier_error = error
        try:
            did_save = self._save(request, is_forced=True, is_last=True)
        except CheckpointError as error:
            if earlier_error:
                error.add_note(f"The save before also failed: {earlier_error}")
            raise
        self.should_stop = True
        if self._schedule.sigterm:
            self._schedule.sigterm.mark_answered()
        if earlier_error:
            earlier_error.add_note(f"Step {request.step} was then saved, because of a SIGTERM.")
            raise earlier_error
        return did_save

    def _is_repeat(self, step: object, *, is_forced: bool, is_last: bool) -> bool:
        """Whether to skip a step that exists. The same on all ranks, however far a background save has come."""
        try:
            number = check_step(step)
        except UsageError:
            return False  # the save raises this on all ranks
        if number == self._saver.last_step and is_forced:
            self._saver.wait()  # that save may yet fail
        expects_repeats = self._schedule.has_interval or is_last
        is_just_saved = number == self._saver.last_step and expects_repeats
        if number != self._restored_step and not is_just_saved:
            return False
        level = logging.DEBUG if expects_repeats else logging.WARNING
        log.log(level, "%s exists, so step %d is not saved again", self._run.at(number).url, number)
        return True

    def wait(self) -> SaveResult | None:
        """Wait until this manager's last save is committed and mirrored, and return its figures.

        Raises:
            CheckpointError: That save, or a copy to the mirror, failed. It is raised once; then this returns None.
        """
        result = self._saver.wait()
        if self._mirror:
            self._team().lead("wait for the mirror", self._mirror.finish)
        return result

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
        derive: Derive | None = None,
        device: Any = None,
        share_reads: bool | None = None,
    ) -> int | None:
        """Load the newest checkpoint that verifies, or just `step`. Returns its step; None if the run has none.

        A damaged checkpoint is passed over with a warning, and renamed. The other arguments are those of `zckpt.load`.

            first_step = (run.restore(state) or 0) + 1

        Raises:
            CorruptCheckpointError: There are checkpoints, and none of them loads.
            CheckpointNotFoundError: There is no such `step`.
            CheckpointError: As from `wait` and `zckpt.load`.
        """
        self.wait()
        self._saver.last_step = self._restored_step = None
        request = LoadRequest(
            path=self._run.directory,
            state=state,
            reshard=reshard,
            strict=strict,
            include=include,
            exclude=exclude,
            rename=rename,
            cast=cast,
            pad=pad,
            derive=derive,
            device=device,
            share_reads=share_reads,
        )
        team = self._team()
        restored = Restore(team, type(self)._runtime(), self._runs, request).run(step)
        if restored is None:
            type(self)._runtime().adapter(team.size).follow(state)
            return None
        self.report = restored.report
        self._restored_step = restored.loaded.step
        mirror = self._mirror
        if mirror and restored.loaded.place == 0:
            team.lead("catch the mirror up", lambda: mirror.catch_up(restored.loaded.step))
        self._schedule.restart_clock()
        for text in restored.warnings:
            warn(text)
        return restored.loaded.step

    def rollback(self, step: int) -> None:
        """Make `step` the newest. Later checkpoints are renamed out of the way, not deleted. Nothing is loaded.

        Raises:
            CheckpointNotFoundError: There is no such step.
            CheckpointError: As from `wait`; or a step that stays is a symbolic link to a later one.
        """
        self.wait()
        roll_back(self._team(), self._runs, step)
        if self._saver.last_step != step:
            self._saver.last_step = None
        if self._restored_step != step:
            self._restored_step = None

    def close(self) -> None:
        """Wait for the last save, free its buffers, and give SIGTERM back, along with one that no save answered.

        Raises:
            CheckpointError: As from `wait`.
        """
        try:
            self.wait()
        finally:
            self._release()
        if self._schedule.sigterm:
            self._schedule.sigterm.pass_on()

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
            self._saver.wait()
        except CheckpointError as save_error:
            if not isinstance(error, Exception | KeyboardInterrupt):  # the notes of a SystemExit are never shown
                raise
            error.add_note(f"The last background save also failed: {save_error}")
        finally:
            self._release()

    def _release(self) -> None:
        try:
            release_memory()
        finally:
            if self._schedule.sigterm:
                self._schedule.sigterm.close()

    def _team(self, channel: str = "main") -> Team:
        return Team(type(self)._runtime().communicator(self._group, self._timeout, channel))
