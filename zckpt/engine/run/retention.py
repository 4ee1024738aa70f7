"""Which checkpoints of a run are kept. No I/O."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zckpt.errors import UsageError


def require_count(option: str, value: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1):
        raise UsageError(f"{option} is {value!r}. It must be a whole number, one or more; or None.")


def best_step(scores: Mapping[int, float | None]) -> int | None:
    """The newest of those with the lowest score."""
    ranked = [(score, -step) for step, score in scores.items() if score is not None]
    return -min(ranked)[1] if ranked else None


@dataclass(frozen=True)
class Retention:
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
        """Lower is better. None for a checkpoint without the metric, or with NaN."""
        if self.keep_best is None or (value := metadata.get(self.keep_best)) is None:
            return None
        try:
            number = float(value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"metadata[{self.keep_best!r}] is {value!r:.80}. keep_best needs a number.") from error
        return None if math.isnan(number) else number if self.best == "min" else -number

    def doomed(self, scores: Mapping[int, float | None], incoming: int = 0) -> list[int]:
        """The steps to remove, oldest first, when `incoming` saves are about to start. Never the newest."""
        if self.keep is None:
            return []
        steps, best = sorted(scores), best_step(scores)
        older = steps[: max(0, len(steps) - max(1, self.keep - incoming))]
        return [step for step in older if step != best and not (self.keep_every and step % self.keep_every == 0)]
