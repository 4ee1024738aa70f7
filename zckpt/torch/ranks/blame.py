"""Who is at fault when a rank's wait fails.

A rank that gives up tells the store, where those that wait look now and then, and only then hangs up. So a connection
that ends while the store knows of no failure means a death. The first rank to give up is the judge: it records a
verdict, which the others wait for, and all raise it.
"""

import errno
import time
from collections.abc import Sequence
from dataclasses import dataclass

from zckpt.engine.ranks.failures import rank_names
from zckpt.torch.ranks.channel import Channel
from zckpt.torch.ranks.errors import AbsentError, LostError, UnreachableError
from zckpt.torch.ranks.roster import Roster, Verdict

# How long the ranks that were waiting have to say for whom, before they count as late themselves.
_GRACE_SECONDS = 2.0
# The judge may die too. Each of the next few ranks waits this many times the grace longer, and then takes over.
_JUDGE_PATIENCE = 5
_DEPUTIES = 3


@dataclass(frozen=True)
class Incident:
    """A failure as one rank saw it."""

    error: Exception
    phase: str
    timeout: float
    #: The ranks that this one was waiting for. Empty if the failure had happened before it began to wait.
    awaited: Sequence[int]


def find_verdict(channel: Channel, incident: Incident, known: Verdict | None) -> Verdict:
    """Leave the session, and agree with the other ranks on why. If this rank judges, a `known` verdict is taken."""
    roster = channel.roster
    earlier = roster.give_up(incident.awaited)
    channel.disconnect()
    grace = _GRACE_SECONDS + 2 * roster.last_delay
    patience = min(earlier, _DEPUTIES) * _JUDGE_PATIENCE * grace
    roster.poll(lambda: roster.verdict() is not None, time.monotonic() + patience)
    verdict = roster.verdict()
    if verdict:
        return verdict
    return roster.end(known or network_verdict(channel.rank, incident) or _blame_others(roster, incident, grace))


def network_verdict(rank: int, incident: Incident) -> Verdict | None:
    """If this rank cannot use the network. It needs no other rank, and no store, to know that."""
    error = incident.error
    if isinstance(error, UnreachableError):
        return Verdict(
            f"Rank {rank} cannot reach {error}. If that rank is alive, set GLOO_SOCKET_IFNAME on every "
            "rank to an interface by which all hosts reach one another, on any port."
        )
    if not isinstance(error, OSError):
        return None
    text = f"On rank {rank}: zckpt's connections failed during '{incident.phase}': {error}."
    if error.errno in (errno.EMFILE, errno.ENFILE):
        text += " Raise the limit on open files with `ulimit -n`, or close some."
    return Verdict(text)


def _blame_others(roster: Roster, incident: Incident, grace: float) -> Verdict:
    error, phase = incident.error, incident.phase
    if isinstance(error, LostError):
        text = f"Gave up on rank {error.peer}, which died or was cut off during '{phase}'. Restart the job. ({error})"
        return Verdict(text, is_death=True)
    late = roster.absent() if isinstance(error, AbsentError) else roster.late_ranks(incident.awaited, grace)
    return Verdict(
        f"Gave up on {rank_names(late) or 'a rank'}, which did not get through '{phase}' within {incident.timeout:g} "
        "s. Check that every rank is alive and makes the same zckpt calls; if storage is just slow, pass a longer "
        "timeout."
    )
