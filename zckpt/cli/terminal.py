"""All that the command writes: results to standard output; progress, warnings and errors to standard error."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TextIO

from zckpt.cli import signals
from zckpt.cli.text import Line, Page, paragraph, plain, spans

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
    """Print a result in the form that was asked for, and return its exit status."""
    if as_json:
        write_json(result.data())
    else:
        _write_lines(sys.stdout, result.lines)
    return result.status


def write_json(data: dict[str, Any]) -> None:
    """Print one object. It is ASCII, so that no name can carry an escape code here either."""
    indent = 2 if _is_terminal(sys.stdout) else None
    _write(sys.stdout, json.dumps(data, allow_nan=False, indent=indent) + "\n")


def complain(label: str, message: str, style: str = "red") -> None:
    """Print "label: message" to standard error.

    Further lines are indented, so that a name with a line break cannot pass for a message of its own.
    """

    def lines(page: Page) -> Iterator[Line]:
        first, *others = message.split("\n")
        head, *rest = paragraph(first, page, first=f"{label}: ", rest="  ")
        yield [(f"{label}:", f"bold {style}"), plain(head).removeprefix(f"{label}:")]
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
    if stream.isatty() or os.environ.get("FORCE_COLOR"):
        _write(stream, _in_colour(stream, lines, is_unicode))
    else:
        page = Page(width=None, is_unicode=is_unicode)
        _write(stream, "".join(plain(line).rstrip(" ") + "\n" for line in lines(page)))


def _in_colour(stream: TextIO, lines: Callable[[Page], Iterable[Line]], is_unicode: bool) -> str:
    """The lines with escape codes, fitted to the terminal. rich is slow to import, so pipes do without it."""
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream)
    styled = [Text.assemble(*spans(line)) for line in lines(Page(console.width, is_unicode))]
    for line in styled:
        line.rstrip()
    with console.capture() as captured:
        console.print(Text("\n").join(styled), soft_wrap=True)
    return captured.get()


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
    """Send a stream that has failed to nowhere. Python flushes once more at exit, and would report it again."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def progress(title: str) -> Iterator["Progress"]:
    """Gives a callback for the engine's progress. It raises KeyboardInterrupt once a signal has come.

    On a terminal it also moves a bar, which is gone when the block ends.
    """
    if not _is_terminal(sys.stderr):
        yield lambda done, total: signals.check()
        return
    bar = _new_bar()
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


def _new_bar() -> "Bar":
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
