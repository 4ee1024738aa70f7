"""One rank's part in the checks: steps with a time limit, whose failure on any rank is known to all."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from msgspec import Struct, field

from zckpt.cli.doctor.launch import Launch
from zckpt.cli.doctor.report import Report
from zckpt.cli.doctor.scratch import Scratch
from zckpt.engine.ranks.communicator import Solo
from zckpt.engine.ranks.failures import as_checkpoint_error, rank_names, sendable
from zckpt.engine.ranks.team import Team
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import Array
from zckpt.storage import locate
from zckpt.storage.base import Storage

if TYPE_CHECKING:
    from zckpt.torch.checkup.rendezvous import Rendezvous

T = TypeVar("T")

#: How much longer than a step's limit its vote waits. The supervisor waits for longer still.
MARGIN_SECONDS = 5.0


@dataclass(frozen=True)
class Request:
    """What the command was asked to do."""

    #: With its symbolic links resolved.
    path: str
    is_remote: bool
    launch: Launch
    #: The limit for each step.
    seconds: float
    #: The most that a rank writes at once to measure speed.
    most_bytes: int


@dataclass
class Status:
    """All that the supervisor must know if the checks end here and now."""

    report: Report
    #: Whether this is the one rank that prints.
    is_reporter: bool
    #: The check that is running, and how long the supervisor is to wait for the next word.
    check: str
    patience: float
    scratch: Scratch | None = None
    is_done: bool = False
    #: Whether this rank ended with no word from the one that prints.
    is_cut_off: bool = False


class Device(Protocol):
    """Where tensors lie. Their bits are given as numpy's integers of 2 or 4 bytes."""

    name: str

    def put(self, bits: Array) -> Any:
        """A new tensor of floats with these bits."""

    def get(self, tensor: Any) -> Array:
        """A tensor's bits."""

    def clear(self, tensor: Any) -> None:
        """Overwrite a tensor with zeros."""


class ProblemError(CheckpointError):
    """A failure whose remedy is not the check's usual one."""

    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.remedy = remedy


class StuckError(CheckpointError):
    """A step ran out of time. Its thread is still at work, so no other check can run."""


class SlowError(CheckpointError):
    """A step failed, but only after ranks had waited for one another until their timeout."""


class _Outcome(Struct):
    """Of a step on one rank, or on all."""

    problem: str | None = None
    is_stuck: bool = False
    is_slow: bool = False
    warnings: list[str] = field(default_factory=list)


class _Ballot(Struct, Generic[T]):
    outcome: _Outcome
    value: T | None = None


def within(seconds: float, work: Callable[[], T]) -> T:
    """Return `work()`, or raise StuckError and leave it to its thread. A dead mount cannot be interrupted."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    # An executor's thread would keep the process from exiting.
    thread = threading.Thread(target=run, name="zckpt-doctor", daemon=True)
    thread.start()
    thread.join(seconds)
    return _answer(future, seconds)


def _answer(future: Future[T], waited: float) -> T:
    if not future.done():
        raise StuckError(f"There was no answer within {waited:.0f} s.")
    return future.result()


class Exam:
    """What the checks of one rank share. All ranks must take the same steps in the same order."""

    def __init__(self, request: Request, status: Status, tell: Callable[[Status], None]) -> None:
        self.request, self.status, self._tell = request, status, tell
        self.rank, self.size = request.launch.rank, request.launch.size
        self.path = locate(request.path)
        #: For saves and loads. A rank that only waits gives up before its step does, and names the one at fault.
        self.timeout = 0.75 * request.seconds
        #: What zckpt has warned of on this rank since the last step, and on any rank so far.
        self.own_warnings: list[str] = []
        self.warnings: list[str] = []
        #: Whether a step is stuck, or a rank has been lost.
        self.is_halted = False
        # The first checks set these.
        self.rendezvous: Rendezvous | None = None
        self.team = Team(Solo())
        #: For each rank, the lowest rank of its machine.
        self.machines: list[int] = []
        #: The last device that this rank found to work, and so its accelerator if it has one.
        self.device: Device | None = None
        # All steps run on one thread, as training does, since torch's current device is the thread's own.
        self._thread = ThreadPoolExecutor(1, "zckpt-doctor")

    def expect(self, seconds: float) -> None:
        """Tell the supervisor the status, and that the next word will come within this time."""
        self.status.patience = seconds + MARGIN_SECONDS
        self._tell(self.status)

    def place(self, name: str) -> Storage:
        """A folder inside the scratch folder."""
        assert self.status.scratch is not None
        return self.path.child(self.status.scratch.name).child(name)

    def each(self, work: Callable[[], None]) -> None:
        """A step: run `work` on every rank. Raises CheckpointError on all if it failed on any."""
        self.gather(work, lambda _: None, None)

    def lead(self, work: Callable[[], T], kind: Any = None) -> T:
        """A step in which only rank 0 works. All ranks get its result, whose type is `kind`."""
        if self.rank == 0:
            return self.gather(work, lambda results: results[0], kind)
        return self.gather(lambda: cast(T, None), lambda results: results[0], kind)

    def gather(self, work: Callable[[], T], combine: Callable[[list[Any]], Any], kind: Any) -> T:
        """A step whose results, of the type `kind`, are combined on rank 0. All ranks get the same."""

        def count(ballots: list[_Ballot[T]]) -> _Ballot[T]:
            outcome = _combined([ballot.outcome for ballot in ballots])
            if outcome.problem:
                return _Ballot(outcome)
            return _Ballot(outcome, combine([ballot.value for ballot in ballots]))

        self.expect(self.request.seconds + 2 * MARGIN_SECONDS)
        own = self._attempt(work)
        message: type[_Ballot[T]] = _Ballot[kind]
        try:
            answer = self.team.vote(self.status.check, lambda: own, count, ballot=message, decision=message)
        except CheckpointError as lost:
            self.is_halted = True
            raise ProblemError(str(lost), "See what that rank printed, and check its machine and network.") from lost
        outcome = answer.outcome
        self.warnings += [text for text in outcome.warnings if text not in self.warnings]
        if outcome.is_stuck:
            raise StuckError(outcome.problem)
        if outcome.is_slow:
            raise SlowError(outcome.problem)
        if outcome.problem:
            raise CheckpointError(outcome.problem)
        return cast(T, answer.value)

    def _attempt(self, work: Callable[[], T]) -> _Ballot[T]:
        ballot: _Ballot[T] = _Ballot(_Outcome())
        started = time.monotonic()
        future = self._thread.submit(work)
        wait([future], self.request.seconds)
        try:
            ballot.value = _answer(future, self.request.seconds)
        except Exception as error:
            ballot.outcome.problem = sendable(explained(error, self.status.check))
            ballot.outcome.is_stuck = isinstance(error, StuckError)
            ballot.outcome.is_slow = time.monotonic() - started >= self.timeout
        ballot.outcome.warnings = list(map(sendable, self.own_warnings))
        self.own_warnings.clear()
        return ballot


def explained(error: Exception, check: str) -> str:
    """An error in words."""
    if isinstance(error, OSError):
        return f"{error}.".removeprefix(f"[Errno {error.errno}] ")
    return str(as_checkpoint_error(error, check))


def _combined(outcomes: list[_Outcome]) -> _Outcome:
    """At most two problems, with their ranks. One that is stuck comes first: it is why the others gave up."""
    warnings = list(dict.fromkeys(text for outcome in outcomes for text in outcome.warnings))
    failures = [outcome for outcome in outcomes if outcome.problem]
    if not failures:
        return _Outcome(warnings=warnings)
    chosen = max(failures, key=lambda outcome: outcome.is_stuck)
    ranks = [rank for rank, outcome in enumerate(outcomes) if outcome.problem == chosen.problem]
    where = "" if len(ranks) == len(outcomes) else f"On {rank_names(ranks)}: "
    problem = f"{where}{chosen.problem}"
    others = [rank for rank, outcome in enumerate(outcomes) if outcome.problem not in (None, chosen.problem)]
    if others:
        problem += f" On rank {others[0]}: {outcomes[others[0]].problem}"
    return _Outcome(problem, chosen.is_stuck, any(outcome.is_slow for outcome in failures), warnings)
