"""`zckpt verify`."""

from collections.abc import Iterator

from zckpt.cli.terminal import Result, progress
from zckpt.cli.text import Line, Page, count, paragraph, size
from zckpt.convert.files.sources import locate_checkpoint
from zckpt.engine.tools.strict import StrictReport, verify_strictly
from zckpt.engine.tools.verify import VerifyReport, verify
from zckpt.errors import UsageError
from zckpt.format.sealing import FORMAT_VERSION


def run_verify(path: str, quick: bool, *, strict: bool = False) -> Result:
    """Check a checkpoint. The exit status is 1 if it has a problem."""
    if strict and quick:
        raise UsageError("--strict has to read the chunks, and --quick does not. Leave one out.")
    if strict:
        return _run_strictly(path)
    with progress("Verifying") as report_progress:
        report = verify(locate_checkpoint(path), quick=quick, progress=report_progress)
    data = _data(report, quick)
    return Result(lambda: data, lambda page: _lines(report, quick, page), status=0 if report.ok else 1)


def _run_strictly(path: str) -> Result:
    with progress("Verifying") as report_progress:
        report = verify_strictly(locate_checkpoint(path), progress=report_progress)
    data = _data(report, quick=False) | {"rules": report.rules}
    return Result(lambda: data, lambda page: _strict_lines(report, page), status=0 if report.ok else 1)


def _data(report: VerifyReport, quick: bool) -> dict[str, object]:
    return {
        "path": report.path,
        "ok": report.ok,
        "quick": quick,
        "problems": report.problems,
        "chunks": report.chunks,
        "bytes": report.bytes,
    }


def _lines(report: VerifyReport, quick: bool, page: Page) -> Iterator[Line]:
    yield from _problem_lines(report, page)
    amount = _amount(report)
    if not report.ok:
        yield from paragraph(f"Damaged: {count(len(report.problems), 'problem')} in {report.path}.", page, "red")
    elif quick:
        yield from paragraph(f"OK: found {amount} in {report.path}. Their bytes were not read.", page, "green")
    else:
        yield from paragraph(f"OK: verified {amount} in {report.path}.", page, "green")


def _strict_lines(report: StrictReport, page: Page) -> Iterator[Line]:
    yield from _problem_lines(report, page)
    if report.is_later_version:
        yield from paragraph(f"Its version is later than {FORMAT_VERSION}, so unknown members were let pass.", page)
    if report.ok:
        verdict = f"OK: verified {_amount(report)} in {report.path}, which keeps the rules for writers."
        yield from paragraph(verdict, page, "green")
    else:
        broken = f"{count(len(report.rules), 'rule')} of spec/rules.md: {', '.join(report.rules)}"
        yield from paragraph(f"Not conforming: {report.path} breaks {broken}.", page, "red")


def _problem_lines(report: VerifyReport, page: Page) -> Iterator[Line]:
    for problem in report.problems:
        yield from paragraph(problem, page, first="- ", rest="  ")


def _amount(report: VerifyReport) -> str:
    return f"{count(report.chunks, 'chunk')} ({size(report.bytes)})"
