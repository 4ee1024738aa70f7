"""Any thread of any rank asks another rank a question at any time, and waits for the answer.

A load cannot say beforehand all that it will read: which index parts it needs depends on the match, and a damaged
block shows only once it is read. But the block exchange moves only what both ends have planned. So for as long as the
load runs, one thread of each rank goes through *rounds*, on a channel of its own:

1. a vote, in which all learn who has questions for whom, and how long those and their answers are;
2. an exchange of the questions;
3. an exchange of the answers.

Each asking thread has one question under way, so memory is bounded by the threads and the exchange's windows.
"""

import enum
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from msgspec import Struct

from zckpt.engine.load.sharing.prefetch import Prefetch
from zckpt.engine.ranks.exchange import Exchange, Hop
from zckpt.engine.ranks.failures import as_checkpoint_error
from zckpt.engine.ranks.team import Team
from zckpt.errors import CheckpointError
from zckpt.threads import thread_count

_PHASE = "read from other nodes"
# What a rank's threads prepare of its answers ahead of the exchange.
_ANSWER_BYTES = 32 << 20
# A round needs all ranks, also those with nothing to ask. They pause for this share of the time for which nobody has
# asked anything, so that a busy spell runs at full speed and a quiet one costs little.
_PAUSE_SHARE = 0.25
_MAX_PAUSE_SECONDS = 0.03
# A rank that has just been answered is likely to ask again. It waits this long for that, to spare all an empty round.
_FOLLOW_UP_SECONDS = 0.005


class _Stage(enum.IntEnum):
    WORKING = 0
    #: It asks no more, but answers until all are done.
    DONE = 1
    #: It ends the rounds for all.
    LEAVING = 2


class _Errand(Struct, frozen=True, array_like=True):
    """What both ends must know of a question."""

    asker: int
    peer: int
    question_bytes: int
    answer_bytes: int


class _Round(Struct, frozen=True, array_like=True):
    """One rank's part in a round, or that of all."""

    errands: list[_Errand]
    stage: _Stage


class _Asked(NamedTuple):
    errand: _Errand
    question: bytes
    answer: Future[memoryview]


class _Heard(NamedTuple):
    question: memoryview
    #: Of its answer.
    nbytes: int


class Courier:
    """One rank's part in the rounds. All ranks start one at the same point, and each must `leave` or `finish` it."""

    def __init__(self, team: Team, answer: Callable[[memoryview], memoryview]) -> None:
        """Nothing else may use the team meanwhile. `answer` is called on several threads at once."""
        self._team, self._answer = team, answer
        self._changed = threading.Condition()
        self._waiting: list[_Asked] = []
        self._stage = _Stage.WORKING
        #: Why nothing more can be asked, once the rounds have ended.
        self._failure: CheckpointError | None = None
        self._ended = threading.Event()
        #: Whether the rounds have ended because some rank has left.
        self.was_left = False

    def start(self) -> None:
        """Begin to take part in the rounds."""
        try:
            threading.Thread(target=self._run, name="zckpt-courier", daemon=True).start()
        except RuntimeError as error:
            self._team.communicator.abandon()
            raise as_checkpoint_error(error, _PHASE) from error

    def ask(self, peer: int, question: bytes, nbytes: int) -> memoryview:
        """Another rank's answer, which must have `nbytes` bytes. Raises CheckpointError if the rounds end first."""
        asked = _Asked(_Errand(self._team.rank, peer, len(question), nbytes), question, Future())
        with self._changed:
            if self._failure:
                raise self._failure
            self._waiting.append(asked)
            self._changed.notify()
        return asked.answer.result()

    def finish(self) -> None:
        """Go on answering until all ranks have finished, or one has left."""
        self._end(_Stage.DONE)

    def leave(self) -> None:
        """End the rounds on all ranks. What they are still asking fails."""
        self._end(_Stage.LEAVING)

    def _end(self, stage: _Stage) -> None:
        with self._changed:
            self._stage = max(self._stage, stage)
            self._changed.notify()
        self._ended.wait()

    def _run(self) -> None:
        failure = CheckpointError("Another rank has stopped reading, so the other nodes' files cannot be reached.")
        asked: list[_Asked] = []
        last_busy = time.monotonic()
        try:
            while True:
                pause = min((time.monotonic() - last_busy) * _PAUSE_SHARE, _MAX_PAUSE_SECONDS)
                asked, stage = self._collect(_FOLLOW_UP_SECONDS if asked else pause)
                agreed = self._agree(_Round([one.errand for one in asked], stage))
                if agreed.stage != _Stage.WORKING:
                    self.was_left = agreed.stage == _Stage.LEAVING
                    break
                if agreed.errands:
                    self._carry_out(agreed.errands, asked)
                    last_busy = time.monotonic()
        except Exception as error:
            failure = as_checkpoint_error(error, _PHASE)
            if failure is not error:  # the other ranks know only of the communicator's own errors
                self._team.communicator.abandon()
        finally:
            self._fail(asked, failure)

    def _collect(self, pause: float) -> tuple[list[_Asked], _Stage]:
        """The questions for the next round. Without any, wait a little for one."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stage != _Stage.WORKING, pause)
            asked, self._waiting = self._waiting, []
            return asked, self._stage

    def _agree(self, own: _Round) -> _Round:
        return self._team.vote(_PHASE, lambda: own, _combine, ballot=_Round, decision=_Round)

    def _carry_out(self, errands: list[_Errand], asked: list[_Asked]) -> None:
        rank, communicator = self._team.rank, self._team.communicator
        mine = [errand for errand in errands if rank in (errand.asker, errand.peer)]
        questions = (memoryview(bytearray(one.question)) for one in asked)
        there = [_hop(rank, errand.asker, errand.peer, errand.question_bytes) for errand in mine]
        heard = [
            _Heard(question, mine[number].answer_bytes)
            for number, question in Exchange(communicator, there, lambda _: next(questions))
            if mine[number].peer == rank
        ]
        back = [_hop(rank, errand.peer, errand.asker, errand.answer_bytes) for errand in mine]
        unanswered: Iterator[_Asked] = iter(asked)
        answers = Prefetch(heard, lambda one: self._answer(one.question), window=_ANSWER_BYTES, threads=thread_count())
        with answers:
            for number, answer in Exchange(communicator, back, lambda _: answers.take()):
                if mine[number].asker == rank:
                    next(unanswered).answer.set_result(answer)

    def _fail(self, asked: list[_Asked], failure: CheckpointError) -> None:
        with self._changed:
            self._failure = failure
            for one in (*asked, *self._waiting):
                if not one.answer.done():
                    one.answer.set_exception(failure)
        self._ended.set()


def _combine(parts: list[_Round]) -> _Round:
    """The ranks' first questions come first, then their second, and so on, so that all ranks are busy at once."""
    turns = [(turn, errand) for part in parts for turn, errand in enumerate(part.errands)]
    errands = [errand for _, errand in sorted(turns, key=lambda pair: pair[0])]
    stages = [part.stage for part in parts]
    if _Stage.LEAVING in stages:
        return _Round(errands, _Stage.LEAVING)
    return _Round(errands, min(stages))


def _hop(rank: int, sender: int, receiver: int, nbytes: int) -> Hop:
    if rank == sender:
        return Hop(nbytes, None, [receiver])
    return Hop(nbytes, sender)
