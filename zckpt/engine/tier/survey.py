"""What a job finds when it looks at its nodes: who they are, and which ledger rules. Nothing is changed."""

from dataclasses import dataclass

from msgspec import Struct

from zckpt.engine.ranks.failures import require_same, sendable
from zckpt.engine.ranks.team import Team
from zckpt.engine.ranks.votes import Pooled
from zckpt.engine.tier.ledger import LEDGER, Ledger, choose, read_ledger
from zckpt.engine.tier.nodes import Nodes, find_nodes
from zckpt.errors import CorruptCheckpointError
from zckpt.storage.base import Storage


@dataclass(frozen=True)
class Survey:
    """The same on all ranks."""

    nodes: Nodes
    #: None if no trace of the run was found.
    ledger: Ledger | None
    #: A sentence for each ledger that should be readable and is not. With these, no `ledger` does not mean a new run.
    unreadable: list[str]
    #: Sentences on what some nodes hold of another run, or of another branch of this one.
    foreign: list[str]


class _Reading(Struct, frozen=True):
    ledger: Ledger | None = None
    problem: str | None = None


class _Verdict(Struct, frozen=True):
    ledger: Ledger | None
    unreadable: list[str]
    foreign: list[str]


def survey(team: Team, local: Storage, directory: Storage | None) -> Survey:
    """On every rank. Raises CheckpointError if it cannot be told which run is meant."""
    url = None if directory is None else sendable(directory.url)
    team.vote("survey", lambda: [url], lambda urls: require_same("the directory", urls), ballot=list[str | None])
    nodes = find_nodes(team, local)

    def read() -> list[_Reading]:
        return [_read(local)] if nodes.is_leader else []

    def decide(pooled: list[Pooled[_Reading]]) -> _Verdict:
        by_name = {nodes.all[nodes.number_of[rank]].name: one.message for one in pooled for rank in one.ranks}
        return _judge(by_name, None if directory is None else _read(directory), url)

    verdict = team.pool("read the ledgers", read, decide, message=_Reading, decision=_Verdict)
    return Survey(nodes, verdict.ledger, verdict.unreadable, verdict.foreign)


def _read(folder: Storage) -> _Reading:
    try:
        return _Reading(read_ledger(folder))
    except (CorruptCheckpointError, OSError) as error:
        return _Reading(problem=sendable(str(error)))


def _judge(on_nodes: dict[str, _Reading], in_directory: _Reading | None, url: str | None) -> _Verdict:
    ledgers = {name: one.ledger for name, one in on_nodes.items() if one.ledger}
    ruling = choose(ledgers, in_directory.ledger if in_directory else None, url)
    readings = dict(on_nodes)
    if in_directory is not None:
        readings[str(url)] = in_directory
    unreadable = [f"Cannot read the ledger of {name}: {one.problem}" for name, one in readings.items() if one.problem]
    if ruling is not None and ruling.steps and in_directory == _Reading():
        unreadable.append(
            f"The nodes hold a run of {url}, which has no {LEDGER} itself. If that directory was emptied for a new "
            "run, empty the local folders too."
        )
    foreign = _of_other_runs(ledgers, ruling)
    if ruling is not None:
        foreign += _of_other_branches(ledgers, ruling)
        if ruling.directory != url and in_directory and in_directory.ledger not in (None, ruling):
            foreign.append(
                f"The nodes' steps were saved with directory={ruling.directory!r}, and {url} has an earlier state of "
                "that run. If it is a copy that is to go its own way, give it a `local` of its own."
            )
    return _Verdict(ruling, unreadable, foreign)


def _of_other_runs(ledgers: dict[str, Ledger], ruling: Ledger | None) -> list[str]:
    others: dict[str, list[str]] = {}
    for name, one in ledgers.items():
        if one.steps and (ruling is None or one.run != ruling.run):
            others.setdefault(one.run, []).append(name)
    return [
        f"The steps of another run in {', '.join(names[:4])} are not used. That run is on {len(names)} of the nodes."
        for names in others.values()
    ]


def _of_other_branches(ledgers: dict[str, Ledger], ruling: Ledger) -> list[str]:
    holders: dict[int, list[str]] = {}
    for name, one in ledgers.items():
        if ruling.has_missed(one):
            holders.setdefault(one.steps[-1].step, []).append(name)
    return [
        f"Step {step} in {', '.join(names[:4])} is not used: a later job of this run went on without knowing of it."
        for step, names in holders.items()
    ]
