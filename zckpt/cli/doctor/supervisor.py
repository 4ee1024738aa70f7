"""The process that the user started. It gives an answer and cleans up, whatever becomes of the checks."""

import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO

from zckpt.cli import signals
from zckpt.cli.doctor.checks import FAREWELL_SECONDS, checks_for, not_run_after, run_checks
from zckpt.cli.doctor.exam import Request, Status, StuckError, explained, within
from zckpt.cli.doctor.launch import Launch
from zckpt.cli.doctor.report import Finding, Report
from zckpt.cli.terminal import complain, show
from zckpt.errors import CheckpointError
from zckpt.storage import locate

_START_SECONDS = 60.0
# torchrun kills a rank 30 s after it has sent a signal.
_REMOVAL_SECONDS = 15.0
# After an abrupt end, the other ranks leave the first try at removal to rank 0.
_HEAD_START_SECONDS = 0.5
_LAST_WORDS_BYTES = 400


def run_doctor(path: str, *, seconds: float, megabytes: int, as_json: bool) -> int:
    """Check the cluster, print the report if this is the rank for that, and return the exit status."""
    launch = Launch.from_environment()
    try:
        storage = within(seconds, lambda: locate(path))
    except StuckError as error:
        raise CheckpointError(
            f"Cannot look up {path} on {socket.gethostname()}. {error} Check the mount, or raise --timeout."
        ) from None
    request = Request(storage.url, storage.remote, launch, seconds, megabytes * 10**6)
    child = _Child(request)
    try:
        try:
            child.follow()
            signals.ignore()
        finally:
            child.kill()
            leftover = _remove_scratch(request, child.status)
    except KeyboardInterrupt as interrupt:
        if child.status.is_reporter or leftover.status == "failed":
            interrupt.add_note(f"A signal came during the check '{child.status.check}'. {leftover.detail}")
            raise
        return 1  # the process ends by the signal all the same
    status = child.status
    _complete(request, status, child.breakdown, leftover)
    result = status.report.result()
    if status.is_reporter:
        return show(result, as_json=as_json)
    if child.breakdown or (status.is_cut_off and request.launch.speaks_when_cut_off):
        for name in status.report.named("failed"):
            finding = status.report.findings[name]
            complain(
                "error", f"Rank {request.launch.rank} failed the check '{name}'. {finding.detail}\n{finding.remedy}"
            )
    if child.breakdown:
        time.sleep(FAREWELL_SECONDS)
    return result.status


class _Child:
    """The process that runs the checks."""

    def __init__(self, request: Request) -> None:
        self._request = request
        report = Report(request.path, request.launch.size)
        self.status = Status(report, request.launch.rank == 0, "ranks", _START_SECONDS)
        #: The finding for the check in which the process crashed or fell silent.
        self.breakdown: Finding | None = None
        self._process: BaseProcess | None = None

    def follow(self) -> None:
        """Start it, and keep `status` up to date until it ends or falls silent."""
        # This process has no threads, so Linux can fork it. macOS's own libraries do not survive that.
        context = (
            multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
        )
        own_end, its_end = context.Pipe()
        with own_end, _nameless_file() as output:
            self._process = context.Process(target=_run_child, args=(self._request, self.status, its_end))
            with its_end, _output_to(output):
                self._process.start()
            has_ended = self._listen(own_end)
            if self.status.is_done:
                return
            if has_ended:
                self._process.join()
                self.breakdown = _crash(self._process.exitcode or 0, output)
            else:
                remedy = "Check the network, GLOO_SOCKET_IFNAME and the mounts. If they are only slow, raise --timeout."
                self.breakdown = Finding("failed", f"There was no answer within {self.status.patience:.0f} s.", remedy)

    def _listen(self, connection: Connection) -> bool:
        """Returns whether the process ended by itself."""
        try:
            while connection.poll(self.status.patience):
                self.status = connection.recv()
                if self.status.is_done:
                    signals.ignore()  # the launcher sends one as soon as another rank has exited with the result
                connection.send(None)
        except (EOFError, ConnectionError):
            return True
        return False

    def kill(self) -> None:
        """After this, nothing of this rank writes any more."""
        if self._process is not None and self._process.pid is not None:
            self._process.kill()
            self._process.join(_REMOVAL_SECONDS)


def _nameless_file() -> IO[bytes]:
    """In memory if it can be, since the disk of temporary files may be the one that is full."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("zckpt-doctor"), "r+b")
    return tempfile.TemporaryFile()


@contextlib.contextmanager
def _output_to(file: IO[bytes]) -> Iterator[None]:
    """A process that is started in this block writes to `file`. Each rank's torch would otherwise print its notices."""
    with contextlib.ExitStack() as undo:
        for stream in (1, 2):
            with contextlib.suppress(OSError):  # it may be closed
                original = os.dup(stream)
                undo.callback(os.close, original)
                undo.callback(os.dup2, original, stream)
                os.dup2(file.fileno(), stream)
        yield


def _run_child(request: Request, status: Status, connection: Connection) -> None:
    signals.ignore()  # Ctrl-C goes to both processes

    def tell(status: Status) -> None:
        connection.send(status)
        connection.recv()

    def end_with_supervisor() -> None:
        supervisor = multiprocessing.parent_process()
        assert supervisor is not None
        supervisor.join()
        os._exit(1)

    threading.Thread(target=end_with_supervisor, daemon=True).start()
    run_checks(request, status, tell)
    os._exit(0)  # without waiting for threads that are stuck


def _crash(exit_code: int, output: IO[bytes]) -> Finding:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
    last_words = " ".join(output.read().decode(errors="replace").split())
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"status {exit_code}"
    remedy = (
        "Check the memory limit, `ulimit -n` and the driver. If they are sound, please report this as a bug in zckpt."
    )
    return Finding("failed", f"The process crashed ({cause}). {last_words}".rstrip(), remedy)


def _remove_scratch(request: Request, status: Status) -> Finding:
    """Remove what the checks did not. Every rank does, since it may be the last that was writing."""
    scratch, is_creator = status.scratch, request.launch.rank == 0
    if scratch is not None:
        if not is_creator:
            time.sleep(_HEAD_START_SECONDS)
        log = logging.getLogger("zckpt")
        log.disabled = True  # it would promise that a later save removes the rest
        try:
            within(_REMOVAL_SECONDS, lambda: scratch.remove(request.path, is_creator=is_creator))
        except (CheckpointError, OSError) as error:
            url = f"{request.path.removesuffix('/')}/{scratch.name}"
            return Finding("failed", f"{url} may be left. {explained(error, 'cleanup')}", f"Delete {url}.")
        finally:
            log.disabled = False
    return Finding("ok", "Nothing is left behind.")


def _complete(request: Request, status: Status, breakdown: Finding | None, leftover: Finding) -> None:
    """Give every check its finding."""
    findings = status.report.findings
    if breakdown:
        findings[status.check] = breakdown
    # A failure that all ranks have heard of stands, so that they exit alike.
    cleanup = findings.pop("cleanup", leftover)
    for check in checks_for(request):
        findings.setdefault(check.name, not_run_after(status.check))
    findings["cleanup"] = leftover if leftover.status == "failed" else cleanup
