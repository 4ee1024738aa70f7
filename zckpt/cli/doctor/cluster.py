"""The checks of the processes: that all are there, reach one another, and may open enough files."""

import contextlib
import hashlib
import importlib.util
import os
import sys
import time

from zckpt.cli.doctor.exam import MARGIN_SECONDS, Exam, ProblemError, StuckError, within
from zckpt.cli.doctor.report import Finding
from zckpt.cli.text import count
from zckpt.engine.ranks.failures import rank_names, require_same
from zckpt.engine.ranks.team import Team
from zckpt.errors import CheckpointError, UsageError
from zckpt.runtime import current_runtime
from zckpt.storage.local.sink import most_unsynced
from zckpt.version import __version__

# From a cold network file system, torch can take minutes to import.
_IMPORT_SECONDS = 300.0
# So ranks start far apart, and get this many times a step's limit to come.
_START_FACTOR = 3
# Many full packets, which a link with the wrong MTU drops though it passes small ones.
_MESSAGE_BYTES = 1 << 20
# What a save may have open besides the files that wait for their sync.
_OTHER_DESCRIPTORS = 160

_SET_RENDEZVOUS = (
    "Export MASTER_ADDR, the name of rank 0's machine, and MASTER_PORT, a free port, before srun or mpirun; or "
    "start the doctor with torchrun."
)
_AGREE = "Run one installation of zckpt everywhere, with an absolute PATH whose symbolic links are the same everywhere."
_START_ALL = "Start the doctor on every task, with srun or torchrun, as you start training."
_REACH_RENDEZVOUS = (
    "Check that rank 0 was started, that MASTER_ADDR names its machine on every machine, and that MASTER_PORT is "
    "free there and open in the firewall. For a slow start, raise --timeout."
)


def ranks(exam: Exam) -> Finding:
    """Import torch, if it is there, and meet the other ranks."""
    exam.expect(max(_IMPORT_SECONDS, exam.request.seconds))
    started = time.monotonic()
    software = f"zckpt {__version__}, without torch"
    if importlib.util.find_spec("torch"):
        software = f"zckpt {__version__} and torch {importlib.import_module('torch').__version__}"
    if exam.size > 1:
        # The longer the import took here, the longer it may take elsewhere.
        _meet(exam, _START_FACTOR * exam.request.seconds + time.monotonic() - started)
        found = f"All {exam.size:,} ranks came, with {software}."
    else:
        exam.machines, exam.status.report.machines = [0], 1
        found = f"1 rank, with {software}. Run under torchrun or srun to check the network and shared storage."
    tasks = exam.request.launch.tasks
    if tasks > exam.size:
        return Finding("warning", f"{found} But Slurm's job has {tasks:,} tasks.", _START_ALL)
    return Finding("ok", found)


def _meet(exam: Exam, seconds: float) -> None:
    launch = exam.request.launch
    started = f"{launch.size:,} processes were started"
    address, port = launch.address, launch.port
    if address is None or port is None:
        raise ProblemError(f"{started}, but they cannot meet without MASTER_ADDR and MASTER_PORT.", _SET_RENDEZVOUS)
    if sys.modules.get("torch") is None:
        raise ProblemError(f"{started}, but ranks find one another only through torch.", "Install torch.")
    from zckpt.torch.checkup.rendezvous import Rendezvous

    exam.expect(seconds)
    try:
        rendezvous = within(seconds, lambda: Rendezvous(address, port, launch.rank, launch.size, seconds))
    except (RuntimeError, StuckError) as error:
        cause = str(error).partition("\n")[0]
        raise ProblemError(f"Cannot meet the other ranks at {address}:{port}. {cause}", _REACH_RENDEZVOUS) from error
    exam.expect(seconds + MARGIN_SECONDS)
    try:
        missing = rendezvous.call_roll(seconds)
    except CheckpointError:
        exam.status.is_reporter = False  # the others do not count this process, and choose among themselves
        raise
    exam.rendezvous = rendezvous
    exam.status.is_reporter = launch.rank == min(set(range(launch.size)) - set(missing))
    if missing:
        raise ProblemError(
            f"Of {launch.size:,} ranks, {rank_names(missing)} did not come to {address}:{port} within {seconds:.0f} s.",
            "Check that every rank is started, with the same MASTER_ADDR and MASTER_PORT, that it can reach that port, "
            f"and that `ulimit -n` on that machine is well above {launch.size:,}. For a slow start, raise --timeout.",
        )
    rendezvous.start_job()


def network(exam: Exam) -> Finding:
    """Connect as a save does, compare what the ranks were given, and pass data between them."""
    from zckpt.torch.ranks.network import machine_name

    seconds = exam.request.seconds + MARGIN_SECONDS
    exam.expect(seconds + MARGIN_SECONDS)
    # On a channel of its own, the team can still vote when a save is stuck.
    exam.team = Team(current_runtime().communicator(None, seconds, "doctor"))
    own = (machine_name(), __version__, exam.path.url.encode(errors="surrogateescape"))

    def compare(ballots: list[tuple[str, str, bytes]]) -> list[int]:
        machines, versions, paths = zip(*ballots, strict=True)
        require_same("the version of zckpt", versions)
        require_same("PATH", [os.fsdecode(path) for path in paths])
        lowest: dict[str, int] = {}
        return [lowest.setdefault(machine, rank) for rank, machine in enumerate(machines)]

    try:
        exam.machines = exam.team.vote(
            "network", lambda: own, compare, ballot=tuple[str, str, bytes], decision=list[int]
        )
    except UsageError as error:
        raise ProblemError(str(error), _AGREE) from error
    machines = exam.status.report.machines = len(set(exam.machines))
    exam.each(lambda: _pass_data(exam))
    started = time.perf_counter()
    exam.team.each("network", lambda: None)
    milliseconds = 1000 * (time.perf_counter() - started)
    return Finding(
        "ok", f"The ranks, on {count(machines, 'machine')}, exchange data, and agree in {milliseconds:.0f} ms."
    )


def _pass_data(exam: Exam) -> None:
    """To the rank that is half of the world away, and so on another machine if there is one."""
    communicator = current_runtime().communicator(None, exam.timeout)
    receiver = (exam.rank + exam.size // 2) % exam.size
    sender = (exam.rank - exam.size // 2) % exam.size
    received = bytearray(_MESSAGE_BYTES)
    transfers = [
        communicator.receive(memoryview(received), sender),
        communicator.send(memoryview(_message_of(exam.rank)), receiver),
    ]
    for transfer in transfers:
        transfer.wait()
    if received != _message_of(sender):
        raise CheckpointError(f"The data from rank {sender} changed on its way.")


def _message_of(rank: int) -> bytearray:
    return bytearray(hashlib.shake_128(b"%d" % rank).digest(_MESSAGE_BYTES))


def descriptors(exam: Exam) -> Finding:
    """Open as many files as a save may."""
    least = exam.gather(_open_many, min, int)
    return Finding("ok", f"A rank may have {least:,} files open.")


def _open_many() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    needed = most_unsynced() + _OTHER_DESCRIPTORS
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(needed):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise CheckpointError(
                f"A save may open {needed:,} more files, which the limit of {limit:,} does not allow: {error.strerror}."
            ) from error
    return limit
