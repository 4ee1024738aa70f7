"""Removes a run's old steps around each save, on rank 0. `planner` decides which."""

from collections.abc import Callable

from zckpt.engine.results import log
from zckpt.engine.run.steps.directory import Run
from zckpt.engine.run.steps.planner import RemovalPlan, plan_removal
from zckpt.engine.run.steps.retention import Retention
from zckpt.engine.save.unseen import warn_without_raising
from zckpt.errors import CheckpointError
from zckpt.storage.base import Storage


class Rotation:
    """Keeps one directory within its retention. What cannot be removed costs only space, so it is a warning."""

    def __init__(self, run: Run, retention: Retention, wait_for_readers: Callable[[int], None] | None = None) -> None:
        """`wait_for_readers` returns once this process no longer reads the given step, as for a copy to the mirror."""
        self._run = run
        self._retention = retention
        self._wait_for_readers = wait_for_readers
        #: The steps whose last removal failed, with the reason. Each rotation tries them again.
        self._unremovable: dict[int, str] = {}
        self._warned: set[tuple[int, str]] = set()
        self._has_warned_of_metric = False

    def make_room(self, destination: Storage, need: int) -> None:
        """Before a save of `need` bytes. If it would not fit even after rotation, raise and remove nothing."""
        self._run.directory.sweep()
        if self._retention.keep is None:
            return
        plan = plan_removal(self._run, self._retention, incoming=1)
        self._unremovable = {step: reason for step, reason in self._unremovable.items() if step in plan.remove}
        if _is_short(destination, need):
            promising = [step for step in plan.remove if step not in self._unremovable]
            self._remove(list(self._unremovable))  # their space counts only once it is free
            reclaimable = sum(self._run.at(step).reclaimable_bytes() for step in promising)
            self._require_space(destination, need, reclaimable)
        self._carry_out(plan)
        if self._unremovable:
            self._require_space(destination, need, reclaimable=0)

    def after_commit(self, step: int) -> None:
        """After this process has committed `step`. Nothing that goes wrong here fails that save."""
        if self._retention.keep is None:
            return
        self._run.forget(step)
        self._run.health(step).trust()
        try:
            self._carry_out(plan_removal(self._run, self._retention))
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove old checkpoints from %s: %s", self._run.directory.url, error)

    def _carry_out(self, plan: RemovalPlan) -> None:
        linked_to = self._run.linked_from(plan.keep, plan.faulty)
        for step, fault in plan.faulty.items():
            if fault.is_corrupt and step not in linked_to:
                self._set_aside(step, fault.problem)
            else:
                self._warn_once(step, "stays, and does not count as kept", fault.problem)
        if plan.remove and plan.best is None:
            self._warn_of_missing_metric()
        self._remove(plan.remove)

    def _warn_of_missing_metric(self) -> None:
        """A slip in `keep_best` would cost the best step. Only logged: the first validation may be yet to come."""
        if self._retention.keep_best is not None and not self._has_warned_of_metric:
            self._has_warned_of_metric = True
            log.warning(
                "No step in %s has a number under %r in its metadata yet, so rotation keeps none as the best.",
                self._run.directory.url,
                self._retention.keep_best,
            )

    def _set_aside(self, step: int, problem: str) -> None:
        self._wait([step])
        try:
            name = self._run.set_aside(step, "corrupt")
        except OSError as error:
            self._warn_once(step, "is damaged, and could not be set aside", f"{error}. {problem}")
        else:
            warn_without_raising(f"Set a damaged checkpoint aside as {name}: {problem}")

    def _remove(self, steps: list[int]) -> None:
        self._wait(steps)
        for step in steps:
            try:
                self._run.remove(step)
            except (OSError, CheckpointError) as error:
                self._unremovable[step] = str(error)
                self._warn_once(step, "could not be removed, and keeps taking space", str(error))
            else:
                self._unremovable.pop(step, None)

    def _wait(self, steps: list[int]) -> None:
        if self._wait_for_readers is not None:
            for step in steps:
                self._wait_for_readers(step)

    def _require_space(self, destination: Storage, need: int, reclaimable: int) -> None:
        try:
            destination.require_space(need, reclaimable)
        except CheckpointError as error:
            if not self._unremovable:
                raise
            step, reason = min(self._unremovable.items())
            raise CheckpointError(
                f"No space for {destination.url}, which needs {need:,} bytes, and the old checkpoint "
                f"{self._run.at(step).url} could not be removed: {reason}. Remove it yourself, or free other space."
            ) from error

    def _warn_once(self, step: int, what: str, reason: str) -> None:
        if (step, what) not in self._warned:
            self._warned.add((step, what))
            warn_without_raising(f"{self._run.at(step).url} {what}: {reason}")


def _is_short(destination: Storage, need: int) -> bool:
    free = destination.free_bytes()
    return free is not None and need > free
