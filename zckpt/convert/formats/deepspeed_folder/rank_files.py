"""Unpickle the files of all ranks, and compare the values in them. Their tensors stay on the disk."""

import functools
from typing import Any, NamedTuple

from zckpt.convert.files.inputs import Folder
from zckpt.convert.formats import torch_file
from zckpt.convert.formats.torch_file import StandIn, first_stand_in, stand_in
from zckpt.convert.formats.torch_file.pickles import untrusted
from zckpt.convert.formats.torch_file.tensors import allowed_globals
from zckpt.convert.request import ReadOptions
from zckpt.convert.state.contents import Refused, Stored
from zckpt.errors import CheckpointError, CorruptCheckpointError, UnsupportedValueError
from zckpt.threads import run_all, thread_count


class RankFile(NamedTuple):
    """What one file holds."""

    path: str
    values: dict[Any, Any]


def read_files(folder: Folder, names: list[str], options: ReadOptions, needed_key: str) -> list[RankFile]:
    """Each file must hold a dict with `needed_key`.

    DeepSpeed's classes get stand-ins. So does all else that restricted reading does not allow, since an object in the
    client's state should not keep anyone from the weights.
    """
    allowed = allowed_globals()

    @functools.cache
    def stand_ins(name: str) -> object | None:
        if name.startswith("deepspeed.") or not (options.trust_pickle or name in allowed):
            return stand_in(name)
        return None

    def read(name: str) -> RankFile:
        file = folder.open(name)
        values = torch_file.load(file.whole(), file.path, options, stand_ins)
        if not isinstance(values, dict) or needed_key not in values:
            raise CorruptCheckpointError(
                f"{file.path} is not what DeepSpeed writes under that name: it has no {needed_key!r}. "
                "Get another copy of it."
            )
        return RankFile(file.path, values)

    # Unpickling holds the interpreter, so threads help only to wait for an object store.
    return run_all(read, names, thread_count(remote=True) if folder.remote else 1)


def or_refused(value: Any, path: str) -> Any:
    """A value from the file at `path`, or a `Refused` if there is a stand-in anywhere in it."""
    found = first_stand_in(value)
    if found is None:
        return value
    name = found.name
    if name.startswith("deepspeed."):
        return Refused(UnsupportedValueError(f"{path} holds a {name}, which zckpt cannot read. Leave that entry out."))
    return Refused(untrusted(path, name))


def is_same(one: Any, other: Any) -> bool:
    """Whether two files hold the same value. Tensors are read for that. False for what cannot be compared."""
    if isinstance(one, StandIn) and isinstance(other, StandIn):
        return one.name == other.name and is_same(vars(one), vars(other))
    if type(one) is not type(other):
        return False
    if isinstance(one, Stored):
        is_alike = (one.dtype, one.shape) == (other.dtype, other.shape)
        return is_alike and all(first == second for first, second in zip(one.stream(), other.stream(), strict=True))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(item, other[key]) for key, item in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, float):
        return repr(one) == repr(other)  # also for NaN
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # an array has no truth value
        return False


def mixed(path: str, other_path: str, what: str) -> CheckpointError:
    """The error for two files that differ in `what`, as those of one save do not."""
    return CorruptCheckpointError(
        f"{path} and {other_path} are not from the same save: they differ in {what}. Copy the whole checkpoint "
        "again, or use another one."
    )
