"""One rank's part in one round of a joint copy. It talks to no other rank, and reports what it could not send."""

import contextlib
from collections.abc import Iterator, Sequence

from zckpt.engine.chunks.source import Source
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.ranks.votes import Failure
from zckpt.engine.tools.joint_copy.assignment import Task, Unsent
from zckpt.engine.tools.transfer import Contents, Transfer, files_of_writer, size_of
from zckpt.errors import CheckpointError, CorruptCheckpointError
from zckpt.format.names import part_key
from zckpt.storage.base import Storage
from zckpt.threads import is_cancelled, run_all


class Sending:
    """Call `prepare`, then `send`, and at last `close`.

    A damaged file is left for another rank, and the rest are sent. After any other error, all are left.
    """

    def __init__(self, source: Source | None, destination: Storage, tasks: Sequence[Task]) -> None:
        """A rank without a `source` gets no tasks."""
        self._source, self._destination, self._tasks = source, destination, tasks
        self._transfer: Transfer | None = None
        #: The files that are still to be written, each with its writer.
        self._left: dict[str, tuple[int, Contents]] = {}
        self._damaged: dict[int, Unsent] = {}
        self._sizes: dict[str, int] = {}
        #: The error after which nothing counts as sent.
        self.failure: Failure | None = None

    def prepare(self, ticket: str, base: Storage | None, *, may_adopt: bool) -> int:
        """Send the parts, and take the files that need no sending. Returns the bytes of the others."""
        if self._source is None or not self._tasks:
            return 0
        with self._noting_failure():
            sink = self._destination.join(ticket)
            transfer = self._transfer = Transfer(self._source, self._destination, sink, _stop_if_cancelled)
            run_all(lambda task: self._take_on(transfer, task), self._tasks, transfer.threads)
            share = transfer.sharing_with(base) if base else None

            def try_shortcuts(file: str) -> None:
                _stop_if_cancelled()
                _, contents = self._left[file]
                if (may_adopt and transfer.adopt(file, contents)) or (share and share(file, contents)):
                    del self._left[file]

            run_all(try_shortcuts, list(self._left), transfer.threads)
        return sum(size_of(contents) for _, contents in self._left.values())

    def _take_on(self, transfer: Transfer, task: Task) -> None:
        _stop_if_cancelled()
        try:
            files = files_of_writer(transfer.source, task.writer)
            if task.files is None:
                self._sizes[part_key(task.writer)] = transfer.copy_part(task.writer)
        except CorruptCheckpointError as error:
            self._damaged[task.writer] = Unsent(task, Failure.of(error))
            return
        for file in files if task.files is None else task.files:
            self._left[file] = task.writer, files[file]
            self._sizes[file] = size_of(files[file])

    def send(self) -> list[Unsent]:
        """Write the other files, each checked as it is read, and make all durable. Returns what is not sent."""
        transfer = self._transfer
        if transfer and not self.failure:
            with self._noting_failure():
                errors = run_all(lambda file: self._write(transfer, file), list(self._left), transfer.threads)
                transfer.sink.finish()
                self._note_damage({file: error for file, error in zip(self._left, errors, strict=True) if error})
        if self.failure:
            return [Unsent(task, self.failure) for task in self._tasks]
        return list(self._damaged.values())

    def _write(self, transfer: Transfer, file: str) -> Failure | None:
        _stop_if_cancelled()
        _, contents = self._left[file]
        try:
            transfer.write_verified(file, contents)
        except CorruptCheckpointError as error:
            return Failure.of(error)
        return None

    def _note_damage(self, failures: dict[str, Failure]) -> None:
        files_by_writer: dict[int, list[str]] = {}
        for file in failures:
            writer, _ = self._left[file]
            files_by_writer.setdefault(writer, []).append(file)
            del self._sizes[file]
        for writer, files in files_by_writer.items():
            self._damaged[writer] = Unsent(Task(writer, files), failures[files[0]])

    def sent(self) -> dict[str, int]:
        """After `send`: the size of each file that this rank has put in place."""
        return {} if self.failure else self._sizes

    def close(self) -> None:
        """Release what is held."""
        if self._transfer:
            self._transfer.sink.close()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = Failure.of(as_checkpoint_error(error, f"write {self._destination.url}"))


def _stop_if_cancelled(*_: int) -> None:
    if is_cancelled():
        raise CheckpointError("The copy was given up.")
