"""Copies to and from devices that go on while this thread hashes, reads or writes.

Both directions take two windows in turn: the device has one, and the thread the other. The thread waits for the copies
of one window just before it starts those of the next, by when they have usually ended. Buffers in host memory may take
part too; their copies are done at once.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

from zckpt.engine.state.buffers import Buffer, CopyQueue, scratch
from zckpt.format.dtypes import Array
from zckpt.plan.boxes import Box

T = TypeVar("T")


class Copies:
    """The copies that one thread has started. The end of a `with` block waits for them, also after an error."""

    def __init__(self) -> None:
        self._queues: set[CopyQueue] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.wait()

    @property
    def are_pending(self) -> bool:
        """Whether a device may still be using memory that it was given."""
        return bool(self._queues)

    def read(self, buffer: Buffer, box: Box, out: Array) -> None:
        """Start to copy a box into `out`, which is complete after `wait`."""
        self._note(buffer)
        buffer.start_read(box, out)

    def write(self, buffer: Buffer, box: Box, values: Array) -> None:
        """Start to copy `values` into a box. They must not change before `wait`."""
        self._note(buffer)
        buffer.start_write(box, values)

    def wait(self) -> None:
        """Wait once for each queue that has been used."""
        for queue in self._queues:
            queue.wait()
        self._queues.clear()

    def _note(self, buffer: Buffer) -> None:
        """Before the copy starts, since Ctrl-C may come right after that."""
        if buffer.queue is not None:
            self._queues.add(buffer.queue)


def read_ahead(steps: Sequence[T], start: Callable[[T, memoryview, Copies], memoryview]) -> Iterator[memoryview]:
    """Each step's bytes, valid until the next. While the caller has one step, the next is on its way.

    `start` begins a step's copies into a window, and returns the part of it that they fill. The windows are not the
    caller's, who could stop early and use them for something else while a copy is still running.
    """
    with scratch() as window, scratch() as other, Copies() as copies:
        filled = None
        for step in steps:
            copies.wait()
            filling = start(step, window, copies)
            if filled is not None:
                yield filled
            filled = filling
            window, other = other, window
        copies.wait()
        if filled is not None:
            yield filled


class WriteBehind:
    """Windows for one thread to fill and write to buffers. All writes are done at the end of a `with` block.

    Example:
        >>> with WriteBehind() as behind:
        ...     for box in boxes:
        ...         values = decode_into(behind.window(), box)
        ...         behind.write(buffer, box, values)
    """

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._window = self._cleanup.enter_context(scratch())
        #: Is taken only once a device has been written to.
        self._other: memoryview | None = None
        #: The writes from each of the two.
        self._from_window, self._from_other = Copies(), Copies()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._cleanup:
            self._from_other.wait()
            self._from_window.wait()

    def window(self) -> memoryview:
        """Memory that no copy is reading. Ask again each time before filling it."""
        if self._from_window.are_pending:
            free = self._cleanup.enter_context(scratch()) if self._other is None else self._other
            self._window, self._other = free, self._window
            self._from_window, self._from_other = self._from_other, self._from_window
        return self._window

    def write(self, buffer: Buffer, box: Box, values: Array) -> None:
        """Start to copy `values` into a box. They lie in the last window, or in memory that nothing changes."""
        self._from_other.wait()
        self._from_window.write(buffer, box, values)
