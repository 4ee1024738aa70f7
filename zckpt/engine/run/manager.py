"""The checkpoint manager: what each of its calls does, in the same order on all ranks.

| Question | Answered by |
|---|---|
| Is this step to be saved? | `schedule`, and `Manager._is_repeat` |
| What happens around a save? | `saving`, and `places` |
| Which old steps go? | `steps/planner` decides, `steps/rotation` removes |
| Which step is loaded? | `restoring` |
| How do steps reach the mirror? | `mirror` |
| What changes with `local`? | `tiered` |
| What more do the trainers need? | `trainers` |
"""

import contextlib
import functools
import logging
import numbers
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
from zckpt.engine.run.places import Places, SharedDirectory
from zckpt.engine.run.saving import Saver
from zckpt.engine.run.schedule import Schedule
from zckpt.engine.run.steps.directory import Run, step_name
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.run.tiered.places import TieredRun
from zckpt.engine.save.background import release_memory
from zckpt.engine.save.request import SaveRequest, check_step
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import CheckpointError, UsageError
from zckpt.storage import Path, StorageOptions, locate


class Manager:
    """`zckpt.CheckpointManager` without torch. Every rank makes the same calls; any may call `steps` alone."""

    #: Set by the public subclass, since the engine does not know torch.
    _runtime: Callable[[], Runtime] = Runtime
    #: For `TrainerManager`: the entry of the state inside which `include` and `exclude` choose.
    _select_within = ""

    def __init__(
        self,
        directory: Path | None,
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
        local: Path | None = None,
        local_copies: int = 2,
        durable_every: int = 1,
    ) -> None:
        retention = Retention(keep, keep_every, keep_best, best)
        self._encoding = Encoding(compression, packed)
        self._replicas = replicas
        self._background = background
        _check_places(directory, mirror, local, local_copies, durable_every)

        def run_at(path: Path) -> Run:
            return Run(locate(path, storage_options), is_incremental=incremental)

        runs = [run_at(path) for path in (directory, mirror) if path is not None]
        if runs[1:] and runs[1].directory.url == runs[0].directory.url:
            raise UsageError(f"The mirror is the directory itself, {runs[0].directory.url}. Choose another.")
        # Not a method, since a cycle would keep a manager that is dropped alive until the next collection.
        team_on = functools.partial(_team, type(self), group, timeout)
        self._team_on = team_on
        self._places: Places
        if local is None:
            self._places = SharedDirectory(runs, retention, team_on)
        else:
            copies, every = int(local_copies), int(durable_every)
            self._places = TieredRun(run_at(local), runs, retention, team_on, copies=copies, durable_every=every)
        self._saver = Saver(self._places, retention)
        #: The step of the last restore, until the next save.
        self._restored_step: int | None = None
        self._schedule = Schedule(every_steps, every_seconds, save_on_sigterm)  # last, since it takes SIGTERM over
        #: True on every rank once a SIGTERM to any of them has led to a committed save.
        self.should_stop = False
        #: The report of the last `restore`.
        self.report: LoadReport | None = None

    def steps(self) -> list[int]:
        """The committed steps, ascending, whether damaged or not: on the nodes, in the directory or in its mirror.

        Raises:
            CheckpointError: The storage could not be listed.
        """
        try:
            return self._places.steps()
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
        due = self._schedule.decide(step, lambda: self._team_on("schedule"))
        if not (due.on_schedule or due.on_sigterm or force):
            return False
        request = SaveRequest(
            path=self._places.home,
            state=state,
            step=step,
            metadata=metadata,
            compression=self._encoding.compression,
            packed=self._encoding.packed,
            replicas=self._replicas,
            include=include,
            exclude=exclude,
            select_within=self._select_within,
        )
        if due.on_sigterm:
            return self._save_on_sigterm(request)
        return self._save(request, is_forced=force, is_last=False)

    def _save(self, request: SaveRequest, *, is_forced: bool, is_last: bool) -> bool:
        if self._is_repeat(request.step, is_forced=is_forced, is_last=is_last):
            return False
        runtime = type(self)._runtime()
        communicator = self._team_on("main").communicator
        self._saver.save(runtime, communicator, request, wait=is_last or not self._background, is_last=is_last)
        self._schedule.restart_clock()
        self._restored_step = None
        return True

    def _save_on_sigterm(self, request: SaveRequest) -> bool:
        """This is the job's last chance, so an earlier save's error is raised only afterwards."""
        earlier_error = None
        self._places.interrupt()
        try:
            self._saver.wait()
        except CheckpointError as error:
            earlier_error = error
        try:
            did_save = self._save(request, is_forced=True, is_last=True)
        except CheckpointError as error:
            if earlier_error:
                error.add_note(f"The save before also failed: {earlier_error}")
            self._secure_after_failure()
            raise
        if not did_save:
            self._places.secure_newest()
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
        log.log(
            level, "%s exists, so step %d is not saved again", self._places.home.child(step_name(number)).url, number
        )
        return True

    def wait(self) -> SaveResult | None:
        """Wait until this manager's last save is committed and all copies have ended, and return the save's figures.

        Raises:
            CheckpointError: That save, or a background copy, failed. It is raised once; then this returns None.
        """
        result = self._saver.wait()
        self._places.wait()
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
        self._places.interrupt()
        self.wait()
        self._saver.last_step = self._restored_step = None
        request = LoadRequest(
            path=self._places.home,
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
        runtime = type(self)._runtime()
        restored = self._places.restore(runtime, request, step)
        if restored is None:
            runtime.adapter(self._team_on("main").size).follow(state)
            return None
        self.report = restored.report
        self._restored_step = restored.loaded.step
        self._schedule.restart_clock()
        for text in restored.warnings:
            warn(text)
        return restored.loaded.step

    def rollback(self, step: int) -> None:
        """Make `step` the newest. Later checkpoints are renamed out of the way, not deleted. Nothing is loaded.

        On the nodes' own disks they count no more, and the next save deletes them. So there `step` is first verified.

        Raises:
            CheckpointNotFoundError: There is no such step.
            CorruptCheckpointError: With `local`: that step cannot be made whole. Nothing was changed.
            CheckpointError: As from `wait`; or a step that stays is a symbolic link to a later one.
        """
        self.wait()
        self._places.roll_back(type(self)._runtime(), step)
        self._forget_all_but(step)

    def _forget_all_but(self, step: int) -> None:
        if self._saver.last_step != step:
            self._saver.last_step = None
        if self._restored_step != step:
            self._restored_step = None

    def close(self) -> None:
        """Wait for the last save, free its buffers, and give SIGTERM back, along with one that no save answered.

        With `local`, the newest step is also copied to the directory.

        Raises:
            CheckpointError: As from `wait`.
        """
        try:
            self._finish()
        finally:
            self._release()
        if self._schedule.sigterm:
            self._schedule.sigterm.pass_on()

    def _finish(self) -> None:
        try:
            self._saver.wait()
        except CheckpointError:
            self._secure_after_failure()
            raise
        self._places.secure_newest()
        self._places.wait()

    def _secure_after_failure(self) -> None:
        """The job's last save has failed, so the one before it is the last. The first error is the one to raise."""
        with contextlib.suppress(CheckpointError):
            self._places.secure_newest()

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
            self._finish_alone()
        except CheckpointError as save_error:
            if not isinstance(error, Exception | KeyboardInterrupt):  # the notes of a SystemExit are never shown
                raise
            error.add_note(f"The last background save also failed: {save_error}")

    def _finish_alone(self) -> None:
        """As `close`, without the other ranks: no copy is begun or waited for."""
        try:
            self._places.interrupt()
            self._saver.wait()
        finally:
            self._release()

    def _release(self) -> None:
        try:
            release_memory()
        finally:
            if self._schedule.sigterm:
                self._schedule.sigterm.close()


def _team(manager: type[Manager], group: Any, timeout: float | None, channel: str) -> Team:
    return Team(manager._runtime().communicator(group, timeout, channel))


def _check_places(directory: Path | None, mirror: Path | None, local: Path | None, copies: int, every: int) -> None:
    for option, value in (("local_copies", copies), ("durable_every", every)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
            raise UsageError(f"{option} is {value!r}. It must be a whole number, one or more.")
    if local is None and (copies, every) != (2, 1):
        raise UsageError("local_copies and durable_every are for the nodes' own disks. Pass `local` too.")
    if local is None and directory is None:
        raise UsageError("None is not a path. Pass the run's folder or URL, or `local` if no storage is shared.")
    if directory is None and mirror is not None:
        raise UsageError("There is a mirror, but no directory. Pass the mirror's folder or URL as the directory.")
