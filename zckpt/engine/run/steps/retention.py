"""Which steps of a run the options ask to keep, supposing that all are intact. No I/O; see `planner` for the rest."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from zckpt.errors import UsageError

#: By step: the metric of `keep_best`, signed so that lower is better. None where a step has none.
Scores: TypeAlias = dict[int, float | None]


def require_count(option: str, value: object) -> None:
    """Raise unless the option is None, or a whole number above zero."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise UsageError(f"{option} is {value!r}. It must be a whole number, one or more; or None.")


def best_step(scores: Scores) -> int | None:
    """The newest of the steps with the lowest score."""
    scored = {step: score for step, score in scores.items() if score is not None}
    newest_first = sorted(scored, reverse=True)
    return min(newest_first, key=scored.__getitem__, default=None)


@dataclass(frozen=True)
class Retention:
    """The options of a manager, or of `zckpt prune`, that say what is kept."""

    keep: int | None
    keep_every: int | None = None
    keep_best: str | None = None
    best: str = "min"

    def __post_init__(self) -> None:
        require_count("keep", self.keep)
        require_count("keep_every", self.keep_every)
        if self.best not in ("min", "max"):
            raise UsageError(f"best is {self.best!r}. Use 'min' or 'max'.")
        if not isinstance(self.keep_best, str | None):
            raise UsageError(f"keep_best is {self.keep_best!r}. Name a key of the metadata, such as 'val_loss'.")

    def score(self, metadata: Mapping[Any, Any]) -> float | None:
        """Lower is better. None without the metric, or for NaN. Raises UsageError if the metric is no number."""
        if self.keep_best is None:
            return None
        value = metadata.get(self.keep_best)
        if value is None:
            return None
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"metadata[{self.keep_best!r}] is {value!r:.80}. keep_best needs a number.") from error
        if math.isnan(number):
            return None
        return number if self.best == "min" else -number

    def recent(self, steps: Iterable[int], incoming: int) -> list[int]:
        """The steps that `keep` has room for beside `incoming` new ones, newest first. The newest is always one."""
        newest_first = sorted(steps, reverse=True)
        if self.keep is None:
            return newest_first
        return newest_first[: max(1, self.keep - incoming)]

    def surplus(self, scores: Scores, incoming: int) -> list[int]:
        """The steps that no option asks for, oldest first."""
        wanted = {*self.recent(scores, incoming), best_step(scores)}
        if self.keep_every:
            wanted.update(step for step in scores if step % self.keep_every == 0)
        return sorted(step for step in scores if step not in wanted)
