"""The directory of a run's checkpoints, as one process sees it. Another process may be rotating it meanwhile."""

import contextlib
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Literal

from zckpt.engine.results import log
from zckpt.engine.run.steps.health import Health
from zckpt.engine.save.request import step_name as step_name
from zckpt.engine.save.request import step_of
from zckpt.storage.base import Storage

#: How often a reader starts again because a writer has overtaken it.
MAX_LOOKS = 100
_SET_ASIDE = re.compile(r"step_[0-9]+\.(corrupt|rolled-back)-[0-9a-f]+")


def reason_set_aside(name: str) -> str | None:
    """The reason in a name that `Run.set_aside` gave; None for any other name."""
    match = _SET_ASIDE.fullmatch(name)
    return match[1] if match else None


class Run:
    """A folder or prefix that holds checkpoints named like `step_00001000`. Nothing else in it is ever changed."""

    def __init__(self, directory: Storage, *, is_incremental: bool = False) -> None:
        self.directory = directory
        #: Whether this process gives each new step the one before as its base.
        self.is_incremental = is_incremental
        self._health: dict[int, Health] = {}

    def at(self, step: int) -> Storage:
        """Where a step lies, or would lie."""
        return self.directory.child(step_name(step))

    def health(self, step: int) -> Health:
        """What this process has learned about a step."""
        if step not in self._health:
            self._health[step] = Health(self.at(step), shares_files=self.is_incremental)
        return self._health[step]

    def steps(self, start: int = 0) -> list[int]:
        """The committed steps from `start` on, ascending, damaged or not."""
        return self._steps(start, known=())

    def base_for(self, step: int) -> int | None:
        """The newest step before this one. None if there is none or it cannot be found: a base is only a saving."""
        with contextlib.suppress(OSError):
            for earlier in reversed(self._folders()):
                if earlier < step and self.at(earlier).holds_checkpoint():
                    return earlier
        return None

    def steps_with_known(self) -> list[int]:
        """Like `steps`, but those that were met before are not looked into again: each look may be a request."""
        steps = self._steps(0, known=self._health)
        for step in self._health.keys() - steps:
            self._health.pop(step, None)
        return steps

    def _steps(self, start: int, known: Collection[int]) -> list[int]:
        """Between the listing and the look into a folder, rotation may have put a newer step in its place."""
        folders = self._folders(start)
        for _ in range(MAX_LOOKS):
            steps = [step for step in folders if step in known or self.at(step).holds_checkpoint()]
            if steps and steps[-1] == folders[-1]:
                break
            earlier, folders = folders, self._folders(start)
            if folders == earlier:
                break
        return steps

    def _folders(self, start: int = 0) -> list[int]:
        numbers = map(step_of, self.directory.children())
        return sorted(step for step in numbers if step is not None and step >= start)

    def unusable_names(self) -> list[str]:
        """For a run without steps, the signs that it is not new: steps set aside as corrupt, or of another format."""
        corrupt = [name for name in self.directory.children() if reason_set_aside(name) == "corrupt"]
        foreign = [step_name(step) for step in self._folders() if self.at(step).is_occupied()]
        return corrupt + foreign

    def other_checkpoints(self) -> list[str]:
        """The checkpoints here that are not steps, such as `final` or `checkpoint-500`."""
        names = []
        for name in self.directory.children():
            if step_of(name) is not None or reason_set_aside(name):
                continue
            with contextlib.suppress(OSError):  # such as lost+found
                if self.directory.child(name).holds_checkpoint():
                    names.append(name)
        if not names:
            return []
        unfinished = self.directory.unfinished()
        return [name for name in names if name not in unfinished]

    def linked_from(self, steps: Iterable[int], candidates: Iterable[int]) -> set[int]:
        """The candidates that `steps` need because of symbolic links, directly or through one another."""
        by_path = {self.at(step).url: step for step in candidates}
        needed = set()
        unvisited = list(steps)
        while unvisited and by_path:
            for path in self.health(unvisited.pop()).linked_paths() & by_path.keys():
                step = by_path.pop(path)
                needed.add(step)
                unvisited.append(step)
        return needed

    def set_aside(self, step: int, reason: Literal["corrupt", "rolled-back"]) -> str:
        """Rename a step, so that it neither counts nor blocks its number. Returns the new name."""
        name = f"{step_name(step)}.{reason}-{secrets.token_hex(4)}"
        self.at(step).rename(name)
        self.forget(step)
        return name

    def remove(self, step: int) -> None:
        """Delete a step; of a symbolic link, only the link."""
        self.forget(step)
        with contextlib.suppress(FileNotFoundError):
            self.at(step).remove()
        log.debug("removed %s", self.at(step).url)

    def forget(self, step: int) -> None:
        """Drop what was learned about a step."""
        self._health.pop(step, None)
