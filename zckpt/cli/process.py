"""The command as a process: its errors, its warnings and its exit status."""

import contextlib
import gc
import logging
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import typer

from zckpt import errors
from zckpt.cli import signals
from zckpt.cli.commands import app
from zckpt.cli.terminal import complain, silence, write_json

FAILED, WRONG_USAGE = 1, 2

# typer exports this class only as the base of another, and its home differs between versions.
_PARSER_ERROR: Any = typer.BadParameter.__base__
# The engine words its remedies for Python, some with the flag in brackets.
_WITH_FLAG = re.compile(r"\b[a-z_]+=\S+ \((--[a-z][^()]*)\)")
_KEYWORD = re.compile(r"(?<=[Pp]ass )(overwrite|rechunk)=True\b")


def main() -> None:
    signals.listen()
    gc.freeze()  # the collector would go through all that was imported, now and again at exit
    with contextlib.suppress(KeyboardInterrupt):  # one that comes when the work is done
        status = run(sys.argv[1:])
        if signals.received() is None:
            sys.exit(status)
    signals.die(signals.received() or signal.SIGINT)


def run(arguments: Sequence[str]) -> int:
    """Carry out one command line, and return its exit status."""
    words = list(arguments) or ["--help"]
    try:
        command = typer.main.get_command(app)
        with _plain_warnings(), command.make_context("zckpt", list(words)) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as done:
        return int(done.exit_code)
    except BrokenPipeError:  # from --help, which typer writes itself
        silence(sys.stdout)
        return 0
    except (Exception, KeyboardInterrupt) as error:
        kind, message, status = _explain(error)
    complain("interrupted" if kind == "Interrupted" else "error", message)
    if "--json" in words[: words.index("--") if "--" in words else None]:
        with contextlib.suppress(OSError):
            write_json({"error": {"type": kind, "message": message}})
    return status


def _explain(error: BaseException) -> tuple[str, str, int]:
    """The error's type as scripts see it, its message, and the exit status."""
    if isinstance(error, KeyboardInterrupt):
        message = " ".join(getattr(error, "__notes__", ["A signal stopped the command."]))
        return "Interrupted", message, 128 + (signals.received() or signal.SIGINT)
    if isinstance(error, _PARSER_ERROR):
        command = error.ctx.command_path if error.ctx else "zckpt"
        return "UsageError", f"{error.format_message()}\nSee `{command} --help`.", WRONG_USAGE
    if isinstance(error, errors.CheckpointError):
        message = _KEYWORD.sub(r"--\1", _WITH_FLAG.sub(r"\1", str(error)))
        if isinstance(error, errors.UsageError):
            return "UsageError", message, WRONG_USAGE
        return next(cls.__name__ for cls in type(error).__mro__ if cls.__name__ in errors.__all__), message, FAILED
    if isinstance(error, OSError | MemoryError):
        return "CheckpointError", str(error) or "There is not enough memory.", FAILED
    trace = "".join(traceback.format_exception(error)).rstrip()
    return "InternalError", f"This is a bug in zckpt. Please report it with these lines.\n{trace}", FAILED


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("warning", record.getMessage(), "yellow")


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Warnings may name what a checkpoint holds, so they take the same way out as errors."""
    log, handler = logging.getLogger("zckpt"), _WarningHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message), "yellow")
            yield
    finally:
        log.removeHandler(handler)
