"""Errors in words: what went wrong, and on which ranks."""

import os
import sys
import traceback
from collections.abc import Iterable, Sequence

from zckpt.errors import CheckpointError, UsageError

_MAX_NAMED_RANKS = 8
#: The packages of zckpt that work on files and buckets.
_STORAGE_CODE = ("zckpt.storage.", "zckpt.convert.", "zckpt.engine.run.", "zckpt.engine.tier.", "zckpt.engine.tools.")


def as_checkpoint_error(error: Exception, phase: str) -> CheckpointError:
    """Any error as one of zckpt's, with the original as its cause."""
    if isinstance(error, CheckpointError):
        return error
    if _is_storage_failure(error):
        text = f"Storage failed during '{phase}': {error}. Fix that and try again; no committed checkpoint was harmed."
    else:
        text = f"{type(error).__name__} during '{phase}': {error}{_where_raised(error)}"
    wrapped = CheckpointError(text)
    wrapped.__cause__ = error
    return wrapped


def _is_storage_failure(error: Exception) -> bool:
    """The user's code raises OSError too: a `state_dict` may read a file. So look at what zckpt was doing."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [module for module in modules if module.startswith("zckpt.")]
    return isinstance(error, OSError) and bool(own) and own[-1].startswith(_STORAGE_CODE)


def _where_raised(error: Exception) -> str:
    """The innermost line outside the standard library. Other ranks get no traceback, only this."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in sys.stdlib_module_names:
            place = f" (at {os.path.basename(frame.f_code.co_filename)}:{line})"
    return place


def rank_names(ranks: Iterable[int]) -> str:
    """For example "rank 1, rank 4". A long list is cut short."""
    listed = sorted(ranks)
    text = ", ".join(f"rank {rank}" for rank in listed[:_MAX_NAMED_RANKS])
    if len(listed) > _MAX_NAMED_RANKS:
        text += f" and {len(listed) - _MAX_NAMED_RANKS} more"
    return text


def require_same(what: str, values: Sequence[object]) -> None:
    """Raise UsageError unless every rank's value is rank 0's."""
    others = [rank for rank, value in enumerate(values) if value != values[0]]
    if others:
        verb = "has" if len(others) == 1 else "differ, the first with"
        raise UsageError(
            f"The ranks disagree on {what}: rank 0 has {values[0]!r}, but {rank_names(others)} {verb} "
            f"{values[others[0]]!r}. Pass the same on all."
        )


def sendable(text: str) -> str:
    """The text without the surrogates that stand for a path's stray bytes, which MessagePack refuses."""
    return text.encode(errors="backslashreplace").decode()
