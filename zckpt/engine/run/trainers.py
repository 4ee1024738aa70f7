"""The manager for a trainer, which keeps local steps beside checkpoints of its own, and chooses between them itself."""

from typing import Any

from zckpt.engine.load.selection import Globs
from zckpt.engine.results import LoadReport
from zckpt.engine.run.manager import Manager
from zckpt.engine.run.tiered.places import TieredRun
from zckpt.format.manifest import Manifest


class TrainerManager(Manager):
    """It needs `local`. All ranks must make the same calls, but for `finish_alone`."""

    def agreed_steps(self) -> list[int]:
        """As `steps`, and the same on all ranks."""
        return self._idle_tier().agreed_steps()

    def require_new(self) -> list[str]:
        """For a run without steps: raise CorruptCheckpointError if it has had any. Returns warnings."""
        return self._idle_tier().require_new(type(self)._runtime())

    def inspect(self, step: int, *, verify: bool) -> Manifest:
        """The manifest of a step. With `verify`, raises CorruptCheckpointError unless the step can be made whole."""
        return self._idle_tier().inspect(type(self)._runtime(), step, verify=verify)

    def load(self, step: int, state: dict[Any, Any], **options: Any) -> LoadReport:
        """As `restore` with a step."""
        self.restore(state, step=step, **options)
        assert self.report is not None
        return self.report

    def save_part(
        self,
        step: int,
        state: dict[Any, Any],
        metadata: dict[str, Any],
        *,
        within: str,
        include: Globs | None,
        exclude: Globs | None,
    ) -> None:
        """As `save`, with patterns over the names inside the entry `within`."""
        self._select_within = within
        self.save(step, state, metadata=metadata, include=include, exclude=exclude)

    def drop_after(self, step: int) -> None:
        """As `rollback`, but there need be no such step. With -1, the run has none afterwards."""
        self._idle_tier().drop_after(step)
        self._forget_all_but(step)

    def finish_alone(self) -> None:
        """As `close`, without the other ranks."""
        self._finish_alone()

    def _idle_tier(self) -> TieredRun:
        assert isinstance(self._places, TieredRun)
        self.wait()
        return self._places
