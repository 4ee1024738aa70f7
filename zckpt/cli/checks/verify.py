"""`zckpt verify`."""

from collections.abc import Iterator

from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, paragraph, size
from zckpt.engine.tools.verify import VerifyReport, verify
from zckpt.storage import locate


def run_verify(path: str, quick: bool) -> Result:
    """Check a checkpoint. The exit status is 1 if it has a problem."""
    with progress("Verifying") as report_progress:
        report = verify(locate(path), quick=quick, progress=report_progress)
    data = {
        "path": report.path,
        "ok": report.ok,
        "quick": quick,
        "problems": report.problems,
        "chunks": report.chunks,
        "bytes": report.bytes,
    }
    return Result(lambda: data, lambda page: _lines(report, quick, page), status=0 if report.ok else 1)


def _lines(report: VerifyReport, quick: bool, page: Page) -> Iterator[Line]:
    for problem in report.problems:
        yield from paragraph(problem, page, first="- ", rest="  ")
    amount = f"{count(report.chunks, 'chunk')} ({size(report.bytes)})"
    if not report.ok:
        yield from paragraph(f"Damaged: {count(len(report.problems), 'problem')} in {report.path}.", page, "red")
    elif quick:
        yield from paragraph(f"OK: found {amount} in {report.path}. Their bytes were not read.", page, "green")
    else:
        yield from paragraph(f"OK: verified {amount} in {report.path}.", page, "green")
