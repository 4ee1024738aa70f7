"""All that the command writes: results to standard output; progress, warnings and errors to standard error."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TextIO

from zckpt.cli import signals
from zckpt.cli.text import Line, Page, paragraph, spans

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

    from zckpt.engine.progress import Progress


@dataclass(frozen=True)
class Result:
    """What a command found or did, for scripts and for people. Only the form that is asked for is built."""

    data: Callable[[], dict[str, Any]]
    lines: Callable[[Page], Iterable[Line]]
    status: int = 0


def show(result: Result, *, as_json: bool) -> int:
    if as_json:
        write_json(result.data())
    else:
        _write_lines(sys.stdout, result.lines)
    return result.status


def write_json(data: dict[str, Any]) -> None:
    # ASCII, so that no name can carry an escape code here either.
    _write(sys.stdout, json.dumps(data, allow_nan=False, indent=2 if _is_terminal(sys.stdout) else None) + "\n")


def complain(label: str, message: str, style: str = "red") -> None:
    """Further lines are indented, so that a name with a line break cannot pass for a message of its own."""

    def lines(page: Page) -> Iterator[Line]:
        first, *others = message.split("\n")
        head, *rest = paragraph(first, page, first=f"{label}: ", rest="  ")
        yield [(f"{label}:", f"bold {style}"), spans(head)[0][0][len(label) + 1 :]]
        yield from rest
        for other in others:
            yield from paragraph(other, page, first="  ", rest="  ")

    with contextlib.suppress(OSError):
        _write_lines(sys.stderr, lines)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _write_lines(stream: TextIO | None, lines: Callable[[Page], Iterable[Line]]) -> None:
    if stream is None:
        return
    is_unicode = (stream.encoding or "").lower().startswith("utf")
    if not (stream.isatty() or os.environ.get("FORCE_COLOR")):
        plain = ("".join(text for text, _ in spans(line)).rstrip(" ") for line in lines(Page(None, is_unicode)))
        _write(stream, "".join(f"{line}\n" for line in plain))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream)
    styled = [Text.assemble(*spans(line)) for line in lines(Page(console.width, is_unicode))]
    for line in styled:
        line.rstrip()
    with console.capture() as captured:
        console.print(Text("\n").join(styled), soft_wrap=True)
    _write(stream, captured.get())


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "ascii"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        silence(stream)
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has all that it wants
            raise


def silence(stream: TextIO) -> None:
    """Python flushes once more at exit, and would report the same failure there."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def progress(title: str) -> Iterator["Progress"]:
    """A bar on a terminal, gone once the work is done. Terminal or not, each report is a point to stop at."""
    if not _is_terminal(sys.stderr):
        yield lambda done, total: signals.check()
        return
    bar = _bar()
    task = bar.add_task(title, total=None)

    def report(done: int, total: int) -> None:
        signals.check()
        bar.update(task, completed=done, total=total)

    bar.start()
    try:
        yield report
    finally:
        with contextlib.suppress(OSError):  # after a hang-up there is no terminal to tidy
            bar.stop()


def _bar() -> "Bar":
    from rich import progress as columns
    from rich.console import Console

    console = Console(file=sys.stderr)
    return columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(bar_width=24),  # short of the edge, or the echo of ^C wraps and the bar stays
        columns.DownloadColumn(),
        columns.TransferSpeedColumn(),
        columns.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )
