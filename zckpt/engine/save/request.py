"""The arguments of a save, before and after they are checked."""

import contextlib
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from zckpt.engine.chunks.writer import Encoding
from zckpt.engine.load.selection import Globs
from zckpt.engine.ranks.team import Team
from zckpt.engine.save.planned import Planned, Stored
from zckpt.engine.save.selecting import Choice
from zckpt.errors import UsageError
from zckpt.format import values
from zckpt.format.limits import MAX_INTEGER
from zckpt.format.values import Node
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.base import Storage
from zckpt.threads import thread_count

_STEP = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,15})")


@dataclass(frozen=True, kw_only=True)
class SaveRequest:
    """The arguments of a save, unchecked: a bad one on any rank must fail all of them.

    The hooks that run on rank 0 may take longer than the other ranks' timeout.
    """

    path: Path | Storage
    state: Any
    step: int | None = None
    metadata: Mapping[Any, Any] | None = None
    compression: str | None = None
    packed: bool = False
    overwrite: bool = False
    replicas: str = "compare"
    storage_options: StorageOptions = None
    include: Globs | None = None
    exclude: Globs | None = None
    #: If given, those two are for the names inside this entry, such as a trainer's model.
    select_within: str = ""
    #: An earlier checkpoint to take unchanged files from. With `choose_base`, the folder below which that lies.
    base: Path | Storage | None = None
    #: Runs on rank 0, and gives the path from `base` to that checkpoint; None if there is none.
    choose_base: Callable[[], str | None] = lambda: ""
    #: Runs on every rank before the state is looked at.
    precondition: Callable[[], None] = lambda: None
    #: Runs on rank 0 once the ranks agree, while the caller still waits.
    check_destination: Callable[[], None] = lambda: None
    #: Runs on rank 0, with the bytes needed, after every other refusal and before any file is written.
    make_room: Callable[[Storage, int], None] = lambda storage, need: None
    #: Runs on rank 0 after the commit.
    after_commit: Callable[[], None] = lambda: None
    #: Runs on every rank once the save has succeeded there.
    after_save: Callable[[], None] = lambda: None
    #: Writes and commits in another way than to storage that all ranks share. `path` may then differ by rank, and
    #: `base`, `make_room` and `after_commit` are not used.
    store: Callable[[Team, Planned], Stored] | None = None


def check_step(step: Any) -> int:
    """A step as a plain int. Raises UsageError if it is not a whole number that the format can hold."""
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and 0 <= operator.index(step) <= MAX_INTEGER:
            return operator.index(step)
    raise UsageError(f"step is {step!r:.80}. It must be a whole number, zero or more.")


def step_name(step: int) -> str:
    """The name of a step's folder."""
    return f"step_{step:08d}"


def step_of(name: str) -> int | None:
    """The reverse of `step_name`; None for any other name."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of a save, checked."""

    storage: Storage
    base: Storage | None
    choice: Choice
    step: int | None
    metadata: Node
    encoding: Encoding
    overwrite: bool
    #: Whether the lowest rank's value is taken where ranks differ.
    lowest: bool


def check_options(request: SaveRequest) -> Options:
    """Raises UsageError for an argument that makes no sense."""
    if request.replicas not in ("compare", "lowest"):
        raise UsageError(f"replicas is {request.replicas!r}. Use 'compare' or 'lowest'.")
    if not isinstance(request.metadata, Mapping | None):
        raise UsageError(f"metadata is a {type(request.metadata).__name__}. Pass a dict of plain values.")

    def storage_at(path: Path | Storage) -> Storage:
        return path if isinstance(path, Storage) else locate(path, request.storage_options)

    thread_count()  # refuses a bad setting
    return Options(
        storage=storage_at(request.path),
        base=None if request.base is None else storage_at(request.base),
        choice=Choice(request.include, request.exclude, request.select_within),
        step=None if request.step is None else check_step(request.step),
        metadata=values.encode(dict(request.metadata or {}), ("metadata",)),
        encoding=Encoding(request.compression, bool(request.packed)),
        overwrite=bool(request.overwrite),
        lowest=request.replicas == "lowest",
    )
