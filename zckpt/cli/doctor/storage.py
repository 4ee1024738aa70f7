"""The checks of PATH. Rank 0 tries what a commit needs, one thing at a time, and then all ranks save together."""

import contextlib
import os
import secrets
import subprocess
import sys
import warnings
from collections.abc import Iterator

import zckpt
from zckpt.cli.doctor.exam import Exam, ProblemError
from zckpt.cli.doctor.report import Finding
from zckpt.cli.doctor.scratch import Scratch
from zckpt.cli.text import size
from zckpt.engine.ranks.communicator import Solo
from zckpt.engine.save import background
from zckpt.engine.save.protocol import SaveRequest
from zckpt.engine.state.adapter import Runtime
from zckpt.errors import CheckpointError, CheckpointExistsError
from zckpt.storage import locate
from zckpt.storage.base import ABANDONED_SECONDS, Storage
from zckpt.storage.descriptors import Descriptor
from zckpt.storage.local import folders, syscalls
from zckpt.storage.local.sink import create, write_fully

_FILE_BYTES = 64 << 10
# Exits with 0 if it gets the lock. Some file systems grant a process a lock that it holds, so it takes another.
_RIVAL = "import fcntl, sys; fcntl.flock(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
_WITHOUT_LOCKS = f"A save counts as dead, and is cleared away, after {ABANDONED_SECONDS / 60:g} minutes of silence."
MOUNT_WITH_LOCKS = "Mount the file system with locks: on NFS without `nolock` and `local_lock`, on Lustre with `flock`."


def write(exam: Exam) -> Finding:
    """Make the scratch folder, and a file in it."""

    def choose() -> Scratch | None:
        return None if exam.path.holds_checkpoint() else Scratch.choose(exam.path)

    scratch = exam.lead(choose, Scratch | None)
    if scratch is None:
        raise ProblemError(
            f"{exam.path.url} is a checkpoint, in which the doctor does not write.",
            f"Give the folder that it lies in: {exam.path.parent().url}",
        )
    exam.status.scratch = scratch  # which the supervisor hears of before the next step
    exam.lead(lambda: _write_and_read(exam.place("write")))
    free = exam.lead(exam.path.free_bytes, int | None)
    return Finding(
        "ok", "A file is read as it was written" + ("." if free is None else f", and {size(free)} are free.")
    )


def _write_and_read(place: Storage) -> None:
    data = secrets.token_bytes(_FILE_BYTES)
    key = "file"
    if place.remote:
        with warnings.catch_warnings(action="ignore"):  # of conditional puts, which are for the next check
            attempt = place.begin(secrets.token_hex(16), overwrite=False)
        try:
            with contextlib.closing(place.join(attempt.ticket)) as sink:
                sink.write(key, [data])
        finally:
            attempt.abort(keep_files=True)
        key = f"{attempt.root}/{key}".lstrip("/")
    else:  # an attempt would also sync and rename, which have checks of their own
        os.makedirs(place.url)
        with create(f"{place.url}/{key}") as file:
            write_fully(file.fd, data)
    if place.read(key, len(data)) != data:
        raise CheckpointError("A file that was just written has other contents.")


def sync(exam: Exam) -> Finding:
    """Make a file and its folder durable."""

    def write_durably() -> None:
        folder = exam.place("write").url
        with create(f"{folder}/synced") as file:
            write_fully(file.fd, secrets.token_bytes(_FILE_BYTES))
            syscalls.sync_file(file.fd)
        folders.make_durable(folder)

    exam.lead(write_durably)
    return Finding("ok", "The file system accepts syncs.")


def commit(exam: Exam) -> Finding:
    """Commit a checkpoint, keep it from a second save, and replace it."""
    # Located anew, since a client finds out about conditional puts, and warns, only once.
    exam.lead(lambda: _commit_and_replace(locate(exam.place("commit").url)))
    means = "a conditional put" if exam.path.remote else "renaming a folder"
    return Finding("ok", f"A checkpoint is committed, and replaced, by {means}.")


def _commit_and_replace(place: Storage) -> None:
    def save_alone(version: int, *, overwrite: bool = False) -> None:
        background.save(Runtime(), Solo(), SaveRequest(path=place, state={"version": version}, overwrite=overwrite))

    save_alone(1)
    with contextlib.suppress(CheckpointExistsError):
        save_alone(2)
        raise CheckpointError("A second save to one path was not refused.")
    save_alone(3, overwrite=True)
    if zckpt.open(place.url).state["version"] != 3:
        raise CheckpointError("The old checkpoint is still found after it was replaced.")


def shared(exam: Exam) -> Finding:
    """Have each rank save a value of its own, and read it again."""

    def save_and_load() -> None:
        url = exam.place("shared").url
        zckpt.save(url, {"rank": zckpt.PerRank(exam.rank)}, timeout=exam.timeout)
        state = {"rank": zckpt.PerRank(-1)}
        zckpt.load(url, state, timeout=exam.timeout)
        if state["rank"].value != exam.rank:
            raise CheckpointError(f"The load gave the value of rank {state['rank'].value}.")

    exam.each(save_and_load)
    found = "Every rank writes into one checkpoint, and reads it."
    if len(set(exam.machines)) == 1:
        found += " They are on one machine, so this says nothing of others."
    return Finding("ok", found)


def lock(exam: Exam) -> Finding:
    """Hold a lock on rank 0, and try to take it from another process there, and from each other machine."""
    path = f"{exam.place('write').url}/file"
    with contextlib.ExitStack() as held:
        if not exam.lead(lambda: held.enter_context(_locking(path)), bool | None):
            return Finding("warning", f"The file system has no locks. {_WITHOUT_LOCKS}", MOUNT_WITH_LOCKS)
        exam.lead(lambda: _require_refusal(path))
        is_rival = exam.rank > 0 and exam.machines[exam.rank] == exam.rank

        def is_refused() -> bool:
            if not is_rival:
                return True
            with _locking(path) as is_granted:
                return is_granted is False

        if not exam.gather(is_refused, all, bool):
            return Finding("warning", f"A lock holds only within one machine. {_WITHOUT_LOCKS}", MOUNT_WITH_LOCKS)
    return Finding("ok", "A lock keeps other processes out.")


@contextlib.contextmanager
def _locking(path: str) -> Iterator[bool | None]:
    """Gives the result of `try_lock`."""
    with Descriptor.open(path, os.O_RDWR) as file:
        yield syscalls.try_lock(file.fd)


def _require_refusal(path: str) -> None:
    rival = subprocess.run([sys.executable, "-I", "-S", "-c", _RIVAL, path], capture_output=True)
    if rival.returncode == 0:
        raise CheckpointError(
            "Two processes on one machine were granted the same lock. A job could take another's running save for a "
            "dead one, and remove it."
        )


def cleanup(exam: Exam) -> Finding:
    """Remove the scratch folder."""
    scratch = exam.status.scratch
    if scratch is not None:
        exam.lead(lambda: scratch.remove(exam.request.path, is_creator=True))
        exam.status.scratch = None
    return Finding("ok", "Nothing is left behind.")
