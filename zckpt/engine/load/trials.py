"""Loads that run an object's own code, which may refuse what it is given.

Whether a module with load hooks accepts a state cannot be known without running the hooks, and they expect the rest
of the state to be loaded. Such a load is a *trial*. It runs once, right after the copy. For a refusal to leave the
state unchanged, one of two things happens first:

- A small state is backed up, and put back if a trial fails.
- Otherwise a module whose saved entries differ from its own *rehearses*: it loads copies, and is put back at once.

If a trial fails with neither, the load is partial.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from zckpt.engine.ranks.failures import sendable
from zckpt.engine.state.adapter import SCALARS, Adapter
from zckpt.engine.state.buffers import Buffer, copy_of, digest_of
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.plan.boxes import Box, volume, within

#: The most that a rank spends on backing up its state.
MAX_BACKUP_BYTES = 128 << 20


class Backup(Protocol):
    """A copy of what an object's load may change."""

    #: What the copy will take. Once that is past the limit it was given, the count may stop.
    nbytes: float

    def take(self) -> Callable[[], None]:
        """Make the copy. The result puts the object back as it is now."""


class Witness(NamedTuple):
    """How to tell that a backup has covered an object whose insides are not known."""

    #: What its `state_dict` gave before the load, and a function that calls it again.
    contents: Any
    ask_again: Callable[[], Any]


@dataclass(frozen=True)
class Trial:
    """The load of one object."""

    name: str
    run: Callable[[], object]
    #: Plans a backup, given the most bytes that it may take.
    plan_backup: Callable[[float], Backup]
    #: Runs the load on copies, notes what it finds, and undoes it. Its argument says whether the new tensors have
    #: been read; in a dry run they have not. None if there is no reason to expect a refusal.
    rehearse: Callable[[bool], None] | None = None
    witness: Witness | None = None


class StateBackup:
    """A backup of all that a load changes up to the end of its trials."""

    def __init__(self, adapter: Adapter, tensors: Sequence[Tensor], trials: Sequence[Trial]) -> None:
        self._adapter, self._tensors = adapter, tensors
        self._witnesses = {trial.name: trial.witness for trial in trials if trial.witness}
        self._objects: list[Backup] = []
        room: float = MAX_BACKUP_BYTES
        for tensor in tensors:
            if room >= 0 and tensor.dtype:
                room -= sum(volume(box) for box, _ in tensor.pieces) * ITEMSIZE[tensor.dtype]
        for trial in trials:
            if room >= 0:
                self._objects.append(trial.plan_backup(room))
                room -= self._objects[-1].nbytes
        self.is_affordable = room >= 0

    def take(self) -> Callable[[], None]:
        """Make the copy. The result puts the state back as it is now."""
        generators = self._adapter.rng_state()
        arrays = [[copy_of(*piece) for piece in _pieces(tensor)] for tensor in self._tensors]
        expected = {name: self._summary(witness.contents) for name, witness in self._witnesses.items()}
        undo_objects = [backup.take() for backup in self._objects]

        def undo() -> None:
            for undo_object in undo_objects:
                undo_object()
            for tensor, before in zip(self._tensors, arrays, strict=True):
                # Described anew, since a trial may have moved its memory.
                now = self._adapter.tensor(tensor.value, "a tensor") or tensor
                for (buffer, box, _), values in zip(_pieces(now), before, strict=True):
                    buffer.write(box, values)
            for name, witness in self._witnesses.items():
                if self._summary(witness.ask_again()) != expected[name]:
                    raise CheckpointError(f"{name!r} keeps some of its state where zckpt could not put it back.")
            self._adapter.set_rng_state(generators)

        return undo

    def _summary(self, value: Any) -> Any:
        """Equal for contents with the same tensors and scalars. Other objects count only by their type."""
        if isinstance(value, dict):
            return {key: self._summary(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._summary, value))
        with contextlib.suppress(UnsupportedValueError):  # such a tensor has been left out of the load
            tensor = self._adapter.tensor(value, "a tensor")
            if tensor is not None:
                return tensor.shape, [digest_of(*piece) for piece in _pieces(tensor)]
        return repr(value) if type(value) in SCALARS else type(value)


def _pieces(tensor: Tensor) -> list[tuple[Buffer, Box, str]]:
    """Each buffer that has elements, with the box of all of them and their dtype."""
    return [(buffer, within(box, box), str(tensor.dtype)) for box, buffer in tensor.pieces if volume(box)]


def attempt(name: str, load: Callable[[], object], refused: dict[str, str]) -> Exception | None:
    """Run an object's load. What it raises is noted under its name, and returned."""
    try:
        load()
    except Exception as error:
        refused[name] = sendable(f"{type(error).__name__}: {error!s:.2000}")
        return error
    return None
