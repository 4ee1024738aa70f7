"""Loads that run an object's own code, which may refuse what it is given.

Whether a module with load hooks accepts a state cannot be known without running the hooks, and they expect all that
stands before them in the state to be loaded. Such a load is a *trial*. It runs once, in its turn among the other
objects. For a refusal to leave the state unchanged, one of two things happens first:

- A small state is backed up, and put back if a trial fails.
- Otherwise a module whose saved entries differ from its own *rehearses*: it loads copies, and is put back at once.

If a trial fails with neither, the load is partial.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zckpt.engine.ranks.failures import sendable
from zckpt.engine.state.adapter import SCALARS, Adapter
from zckpt.engine.state.buffers import Buffer, copy_of, digest_of
from zckpt.engine.state.holders import Backup, Holder
from zckpt.engine.state.tensors import Tensor
from zckpt.errors import CheckpointError, UnsupportedValueError
from zckpt.format.dtypes import ITEMSIZE
from zckpt.plan.boxes import Box, volume, within

#: The most that a rank spends on backing up its state.
MAX_BACKUP_BYTES = 128 << 20


class Trial(NamedTuple):
    """The load of one object."""

    name: str
    #: Runs the load on copies, notes what it finds, and undoes it. Its argument says whether the new tensors have
    #: been read; in a dry run they have not. None if there is no reason to expect a refusal.
    rehearse: Callable[[bool], None] | None = None


class Witness(NamedTuple):
    """An object whose insides are not known. Only its own word can show that a backup has covered it."""

    name: str
    holder: Holder
    #: What it handed out before the load.
    contents: Any


class StateBackup:
    """A backup of all that a load changes: the tensors that it fills in place, and the state's objects."""

    def __init__(self, adapter: Adapter, tensors: Sequence[Tensor], objects: Backup, witnesses: list[Witness]) -> None:
        self._adapter, self._tensors, self._objects, self._witnesses = adapter, tensors, objects, witnesses
        #: Each puts back an object that needs no copy, such as a dataclass.
        self.undos: list[Callable[[], None]] = []

    @staticmethod
    def plan(
        adapter: Adapter, tensors: Sequence[Tensor], objects: list[Any], witnesses: list[Witness]
    ) -> "StateBackup | None":
        """None if the backup would be too large."""
        nbytes = sum(volume(box) * ITEMSIZE[dtype] for tensor in tensors for _, box, dtype in _pieces(tensor))
        if nbytes > MAX_BACKUP_BYTES:
            return None
        backup = adapter.plan_backup(objects, MAX_BACKUP_BYTES - nbytes)
        return None if backup is None else StateBackup(adapter, tensors, backup, witnesses)

    def take(self) -> Callable[[], None]:
        """Make the copy. The result puts the state back as it is now, or raises CheckpointError."""
        generators = self._adapter.rng_state()
        arrays = [[copy_of(*piece) for piece in _pieces(tensor)] for tensor in self._tensors]
        summaries = [self._summary(witness.contents) for witness in self._witnesses]
        undo_objects = self._objects.take()

        def undo() -> None:
            for undo_one in self.undos:
                undo_one()
            undo_objects()
            for tensor, before in zip(self._tensors, arrays, strict=True):
                # Described anew, since a trial may have moved its memory.
                now = self._adapter.tensor(tensor.value, "a tensor") or tensor
                for (buffer, box, _), values in zip(_pieces(now), before, strict=True):
                    buffer.write(box, values)
            for witness, summary in zip(self._witnesses, summaries, strict=True):
                if self._summary(witness.holder.contents_now()) != summary:
                    raise CheckpointError(
                        f"{witness.name!r} keeps some of its state where zckpt could not put it back."
                    )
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


class Refusals:
    """What the objects of one rank have raised. The other loads go on meanwhile, since they may be collectives."""

    def __init__(self, texts: dict[str, str]) -> None:
        """Each error is put into `texts`, under its object's name."""
        self._texts = texts
        self.first: Exception | None = None

    def attempt(self, name: str, load: Callable[[], object]) -> None:
        """Run an object's load, and note what it raises."""
        try:
            load()
        except Exception as error:
            self._texts[name] = sendable(f"{type(error).__name__}: {error!s:.2000}")
            self.first = self.first or error
