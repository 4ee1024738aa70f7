"""What saves and loads return, and the line that each logs."""

import inspect
import itertools
import logging
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("zckpt")


@dataclass(frozen=True, kw_only=True)
class SaveResult:
    """What a save wrote, and how long that took."""

    path: str
    step: int | None
    #: Chunk bytes that all ranks wrote.
    bytes: int
    #: Tensor bytes that ranks sent to one another.
    bytes_exchanged: int
    #: From the call to the commit.
    seconds: float
    #: How long the caller was held up.
    pause: float
    #: Chunk bytes that were taken from the base instead. They are not in `bytes`.
    bytes_reused: int = 0
    #: The checkpoint that they were taken from; None if there were none.
    base: str | None = None


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What a load did. Its lists of names cover all ranks, and are the same on each."""

    path: str
    step: int | None
    metadata: dict[Any, Any]
    saved_world_size: int
    world_size: int
    #: Chunk bytes that this rank needed, each counted once.
    bytes: int
    seconds: float
    #: In the state but not in the checkpoint; left as they were.
    missing: tuple[str, ...]
    #: In the checkpoint, inside something that was loaded, but in no rank's state.
    unexpected: tuple[str, ...]
    #: Of another shape, dtype or kind; left as they were.
    mismatched: tuple[str, ...]
    #: Not asked for: left out by `include` or `exclude`, or a top-level entry that the state lacks.
    skipped: tuple[str, ...]
    #: Per-rank values that stayed as they were, because the world size changed.
    kept: tuple[str, ...]
    cast: tuple[str, ...]
    padded: tuple[str, ...]
    #: All that was doubtful about the load. Each was also given as a RuntimeWarning, except in a dry run.
    warnings: tuple[str, ...] = ()
    #: False for a source in another format, whose values were not verified by digests because it has none.
    verified: bool = True
    #: After a restore by a manager with `local`, the chunk bytes that this rank took from each tier: "local" is its
    #: own node, "peer" any other node, and then come "directory" and "mirror". None after any other load.
    tiers: dict[str, int] | None = None


def warn(text: str) -> None:
    """For what both a person at the terminal and the log of an unattended job must show."""
    log.warning("%s", text)
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("zckpt."), frames)
    warnings.warn(text, RuntimeWarning, stacklevel=1 + len(list(own)))  # at the line that called zckpt


def log_save(result: SaveResult, rank: int) -> None:
    """One line for each save: at the level INFO on rank 0, and DEBUG on the others."""
    log.log(
        logging.DEBUG if rank else logging.INFO,
        "saved %s: %d bytes in %.3f s, pause %.3f s%s",
        *(result.path, result.bytes, result.seconds, result.pause),
        f", {result.bytes_reused} more bytes reused from {result.base}" if result.base else "",
    )


def log_load(report: LoadReport, rank: int) -> None:
    """One line for each load: at the level INFO on rank 0, and DEBUG on the others."""
    left = {kind: len(getattr(report, kind)) for kind in ("missing", "unexpected", "mismatched", "skipped", "kept")}
    log.log(
        logging.DEBUG if rank else logging.INFO,
        "loaded %s on %d ranks (saved on %d): %d bytes on this rank in %.3f s%s%s",
        *(report.path, report.world_size, report.saved_world_size, report.bytes, report.seconds),
        "".join(f", {count} {kind}" for kind, count in left.items() if count),
        "" if report.verified else ", not verified by digests",
    )
