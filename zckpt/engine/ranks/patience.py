"""Work that may take any rank longer than the others' timeout, such as sending files to slow storage."""

import threading
from collections.abc import Callable
from typing import TypeVar

from zckpt.engine.ranks.team import Team
from zckpt.threads import run_all

T = TypeVar("T")

_VOTES_PER_TIMEOUT = 4
_MAX_SECONDS_BETWEEN_VOTES = 0.5


def work_patiently(team: Team, phase: str, work: Callable[[], T]) -> T:
    """As `Team.each`, however long `work` takes. It must not use the communicator.

    While it runs, the ranks vote again and again on whether all are done. So they still notice a rank that dies, is
    stopped or has failed. `threads.is_cancelled` then tells `work` to give up, and the error is raised once it has.
    """
    if team.size == 1:
        return team.each(phase, work)
    results: list[T] = []
    errors: list[Exception] = []
    ended = threading.Event()
    pause = min(team.communicator.timeout / _VOTES_PER_TIMEOUT, _MAX_SECONDS_BETWEEN_VOTES)

    def run_work() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)
        except BaseException:
            errors.append(InterruptedError("the work was interrupted"))
            raise
        finally:
            ended.set()

    def is_done() -> bool:
        has_ended = ended.wait(pause)
        if errors:
            raise errors[0]
        return has_ended

    def vote_until_all_are_done() -> None:
        while not team.vote(phase, is_done, all, ballot=bool, decision=bool):
            pass

    run_all(lambda task: task(), [run_work, vote_until_all_are_done], threads=2)
    return results[0]
