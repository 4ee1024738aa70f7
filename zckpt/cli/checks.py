"""`zckpt verify` and `zckpt stats`."""

from collections.abc import Iterator
from typing import Any

from zckpt.cli.names import select
from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, number, paragraph, size, table
from zckpt.cli.values import json_number
from zckpt.engine.chunks.source import Source
from zckpt.engine.tools.stats import Stats, stats
from zckpt.engine.tools.verify import verify
from zckpt.storage import locate


def audit(path: str, quick: bool) -> Result:
    with progress("Verifying") as report_progress:
        report = verify(locate(path), quick=quick, progress=report_progress)

    def data() -> dict[str, Any]:
        found = {"problems": report.problems, "chunks": report.chunks, "bytes": report.bytes}
        return {"path": report.path, "ok": report.ok, "quick": quick, **found}

    def lines(page: Page) -> Iterator[Line]:
        for problem in report.problems:
            yield from paragraph(problem, page, first="- ", rest="  ")
        amount = f"{count(report.chunks, 'chunk')} ({size(report.bytes)})"
        if not report.ok:
            yield from paragraph(f"Damaged: {count(len(report.problems), 'problem')} in {report.path}.", page, "red")
        elif quick:
            yield from paragraph(f"OK: found {amount} in {report.path}. Their bytes were not read.", page, "green")
        else:
            yield from paragraph(f"OK: verified {amount} in {report.path}.", page, "green")

    return Result(data, lines, 0 if report.ok else 1)


def measure(path: str, name: str | None) -> Result:
    source = Source.open(locate(path))
    names = select(source, name)
    with progress("Reading") as report_progress:
        found = stats(source, names, report_progress)

    def data() -> dict[str, Any]:
        tensors = {
            name: {"min": json_number(one.min), "max": json_number(one.max), "nan": one.nan, "inf": one.inf}
            for name, one in found.items()
        }
        return {"path": source.storage.url, "tensors": tensors}

    def lines(page: Page) -> Iterator[Line]:
        yield from table(("tensor", "min", "max", "NaN", "inf"), [_row(*one) for one in found.items()], "<>>>>", page)
        yield from [""] if found else []
        if not (odd := [name for name, one in found.items() if one.nan or one.inf]):
            yield f"No NaN or inf in {count(len(found), 'tensor')}.", "green"
            return
        yield f"NaN or inf in {len(odd):,} of {count(len(found), 'tensor')}:", "red"
        yield from (f"  {name}" for name in odd[:10])
        yield from [f"  {page.ellipsis} {len(odd) - 10:,} more"] if len(odd) > 10 else []

    return Result(data, lines)


def _row(name: str, found: Stats) -> list[Line]:
    ends = ["-" if end is None else number(end) for end in (found.min, found.max)]
    odd = [(f"{amount:,}", "red" if amount else "dim") for amount in (found.nan, found.inf)]
    return [(name, "red" if found.nan or found.inf else ""), *ends, *odd]
