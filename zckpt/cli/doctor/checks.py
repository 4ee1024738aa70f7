"""The list of checks, and the child process that runs them."""

import errno
import logging
import os
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

from zckpt.cli.doctor import cluster, speed, storage, tensors
from zckpt.cli.doctor.exam import MARGIN_SECONDS, Exam, ProblemError, Request, SlowError, Status, StuckError, explained
from zckpt.cli.doctor.report import Finding, Report

#: How long a rank that is through stays for the others, so that the launcher does not end them before the report.
FAREWELL_SECONDS = MARGIN_SECONDS


class Check(NamedTuple):
    """One line of the report."""

    name: str
    run: Callable[[Exam], Finding]
    #: It is not run unless these passed, as far as they are on the list.
    needs: tuple[str, ...]
    remedy: str


_RAISE_LIMIT = (
    "Raise the limit before the job starts, as with `ulimit -n 65536`. Under Slurm, see PropagateResourceLimits."
)
_REPORT_BUG = "Test the machine's memory and its storage. If they are sound, please report this as a bug in zckpt."
_REMEDIES_BY_ERROR = {
    errno.EMFILE: _RAISE_LIMIT,
    errno.ENOSPC: "Free some space, or choose another PATH.",
    errno.EDQUOT: "Free some space, or have the quota raised.",
    errno.EROFS: "Mount the file system for writing, or choose another PATH.",
    errno.ENOTDIR: "Give a folder as PATH. It need not exist, but no part of it may be a file.",
    errno.ELOOP: "Mend the symbolic link, or choose another PATH.",
}
_IF_SLOW = "If the storage or the device is only slow, raise --timeout. Otherwise check the mount, endpoint or driver."


def checks_for(request: Request) -> list[Check]:
    """The checks that apply, in their order."""
    if request.is_remote:
        of_storage = [
            Check("write", storage.write, ("network",), "Check the bucket, the endpoint, the region and the keys."),
            Check("commit", storage.commit, ("write",), "Use keys that may get, put, list and delete under PATH."),
            Check("shared", storage.shared, ("commit",), "Give all machines one endpoint, and keys that may write."),
        ]
    else:
        of_storage = [
            Check("write", storage.write, ("network",), "Choose a folder in which this user may create files."),
            Check("sync", storage.sync, ("write",), "Check the disk, or choose a file system that has fsync."),
            Check(
                "rename",
                storage.commit,
                ("sync",),
                "Choose a file system that renames folders. For a mounted bucket, give its s3://, gs:// or az:// URL.",
            ),
            Check(
                "shared",
                storage.shared,
                ("rename",),
                "Choose a PATH that every machine has mounted for writing, or an object store.",
            ),
            Check("lock", storage.lock, ("write", "shared"), storage.MOUNT_WITH_LOCKS),
        ]
    checks = [
        Check("ranks", cluster.ranks, (), "Check that torch can be imported, and each rank's RANK and WORLD_SIZE."),
        Check(
            "network",
            cluster.network,
            ("ranks",),
            "Set GLOO_SOCKET_IFNAME to an interface on which all machines reach one another, on any TCP port.",
        ),
        Check("descriptors", cluster.descriptors, ("network",), _RAISE_LIMIT),
        *of_storage,
        Check("tensors", tensors.tensors, ("rename", "commit", "shared"), _REPORT_BUG),
        Check("devices", tensors.devices, ("tensors",), "Check the driver, and that the device has free memory."),
        Check("speed", speed.speed, ("tensors",), "Check the storage under load, or lower --megabytes."),
        Check("cleanup", storage.cleanup, (), "Delete the folder .zckpt-doctor-* in PATH."),
    ]
    left_out = {"network", "shared"} if request.launch.size == 1 else set()
    return [check for check in checks if check.name not in left_out]


def run_checks(request: Request, status: Status, tell: Callable[[Status], None]) -> None:
    """Run the checks with the other ranks. `tell` returns once the supervisor has the status."""
    exam = Exam(request, status, tell)
    _collect_warnings(exam)
    for check in checks_for(request):
        if exam.is_halted:
            break  # the supervisor completes the report
        status.check = check.name
        status.report.findings[check.name] = _obstacle(check, status.report) or _finding(exam, check)
    status.is_done = True
    exam.expect(2 * FAREWELL_SECONDS)
    if exam.rendezvous is not None:
        status.is_cut_off = not exam.rendezvous.leave(FAREWELL_SECONDS, is_reporter=status.is_reporter)
    elif not status.is_reporter:
        launch = request.launch
        status.is_cut_off = launch.address is not None and launch.port is not None
        time.sleep(FAREWELL_SECONDS / 2)
    exam.expect(0)


def _obstacle(check: Check, report: Report) -> Finding | None:
    """The finding for a check that cannot run, since one that it needs failed or could not run either."""
    for name in check.needs:
        needed = report.findings.get(name)
        if needed and needed.status == "failed":
            return not_run_after(name)
        if needed and needed.status == "not_run":
            return needed
    return None


def not_run_after(name: str) -> Finding:
    """The finding for a check that the failure of another keeps from running."""
    return Finding("not_run", f"Needs {name}.")


def _finding(exam: Exam, check: Check) -> Finding:
    known = len(exam.warnings)
    try:
        finding = check.run(exam)
    except Exception as error:
        # Without ranks, no other check means anything.
        exam.is_halted |= isinstance(error, StuckError) or check.name in ("ranks", "network")
        return Finding("failed", explained(error, check.name), _remedy(error, check))
    # Each save may warn of the same thing. zckpt's warnings include their remedies.
    new = exam.warnings[known:]
    if not new:
        return finding
    return Finding("warning", " ".join([finding.detail, *new]), finding.remedy)


def _remedy(error: Exception, check: Check) -> str:
    # By the text, since that is all that comes from another rank.
    for code, remedy in _REMEDIES_BY_ERROR.items():
        if os.strerror(code) in str(error):
            return remedy
    if isinstance(error, ProblemError):
        return error.remedy
    if isinstance(error, StuckError | SlowError) and check.name != "network":
        return _IF_SLOW
    return check.remedy


def _collect_warnings(exam: Exam) -> None:
    """zckpt gives all that a user must hear of as a RuntimeWarning. Other libraries' notices are not the report's."""

    def collect(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if issubclass(category, RuntimeWarning):
            exam.own_warnings.append(str(message))

    warnings.simplefilter("default")
    warnings.showwarning = collect
    logging.getLogger("zckpt").handlers = [logging.NullHandler()]
