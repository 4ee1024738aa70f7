"""`zckpt verify --strict`: the rules for writers in `spec/rules.md`, most of which readers let pass.

A checkpoint is first verified as usual, which is the rule `readable`. Only one that keeps it is searched for the rest.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from zckpt.engine.chunks.source import Source
from zckpt.engine.progress import Progress
from zckpt.engine.tools.strict import chunks, documents, paths, ranks, values
from zckpt.engine.tools.strict.rules import Rule, Violation, is_later_version
from zckpt.engine.tools.verify import VerifyReport, verify_source
from zckpt.errors import CorruptCheckpointError
from zckpt.storage.base import Storage

# A writer's bug tends to show in every tensor.
_MAX_PROBLEMS_PER_RULE = 20


@dataclass(frozen=True, kw_only=True)
class StrictReport(VerifyReport):
    """Each problem begins with its rule, as in "[padding] ..."."""

    #: The names of the broken rules, sorted.
    rules: list[str]
    #: Whether a later minor version may have defined members and types that were therefore let pass.
    is_later_version: bool = False


def verify_strictly(storage: Storage, *, progress: Progress | None = None) -> StrictReport:
    """Check the checkpoint in `storage` against every rule that its files can show. Raises as `verify` does."""
    try:
        source = Source.open(storage)
    except CorruptCheckpointError as error:
        problems, rules = _summarize([Violation(Rule.READABLE, str(error))])
        return StrictReport(path=storage.url, problems=problems, rules=rules, chunks=0, bytes=0)
    report = verify_source(source, progress=progress)
    if report.ok:
        problems, rules = _summarize(_violations(source))
    else:
        problems, rules = _summarize(Violation(Rule.READABLE, problem) for problem in report.problems)
    return StrictReport(
        path=report.path,
        problems=problems,
        rules=rules,
        chunks=report.chunks,
        bytes=report.bytes,
        is_later_version=is_later_version(source.manifest),
    )


def _violations(source: Source) -> Iterator[Violation]:
    yield from documents.check(source)
    yield from values.check(source)
    yield from ranks.check(source)
    yield from paths.check(source)
    yield from chunks.check(source)


def _summarize(violations: Iterable[Violation]) -> tuple[list[str], list[str]]:
    """The problems to show, and the names of their rules."""
    problems = []
    counts: Counter[Rule] = Counter()
    for rule, text in violations:
        counts[rule] += 1
        if counts[rule] <= _MAX_PROBLEMS_PER_RULE:
            problems.append(f"[{rule}] {text}")
    for rule, count in counts.items():
        if count > _MAX_PROBLEMS_PER_RULE:
            problems.append(f"[{rule}] This rule is broken in {count - _MAX_PROBLEMS_PER_RULE} more places.")
    return problems, sorted(rule.value for rule in counts)
