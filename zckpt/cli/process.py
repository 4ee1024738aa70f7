"""The command as a process: its errors, its warnings and its exit status."""

import contextlib
import gc
import itertools
import logging
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import typer

from zckpt import errors
from zckpt.cli import signals
from zckpt.cli.commands import app
from zckpt.cli.terminal import complain, silence, write_json

# Exit statuses.
FAILED = 1
WRONG_USAGE = 2

# typer exports this class only as the base of another, and its home differs between versions.
_PARSER_ERROR: Any = typer.BadParameter.__base__
# The engine words its remedies for Python. These find "packed=True (--packed)" and "Pass overwrite=True".
_WITH_FLAG = re.compile(r"\b[a-z_]+=\S+ \((--[a-z][^()]*)\)")
_KEYWORD = re.compile(r"(?<=[Pp]ass )(overwrite|rechunk)=True\b")


class _Failure(NamedTuple):
    #: The error's type as scripts see it in JSON.
    type: str
    message: str
    status: int


def main() -> None:
    """The entry point of the `zckpt` command. It exits with the command's status, or by the signal that stopped it."""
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
        failure = _explain(error)
    complain("interrupted" if failure.type == "Interrupted" else "error", failure.message)
    # The parser may be what failed, so the flag is looked for here. What follows "--" is no flag.
    if "--json" in itertools.takewhile(lambda word: word != "--", words):
        with contextlib.suppress(OSError):
            write_json({"error": {"type": failure.type, "message": failure.message}})
    return failure.status


def _explain(error: BaseException) -> _Failure:
    if isinstance(error, KeyboardInterrupt):
        message = " ".join(getattr(error, "__notes__", ["A signal stopped the command."]))
        return _Failure("Interrupted", message, 128 + (signals.received() or signal.SIGINT))
    if isinstance(error, _PARSER_ERROR):
        command = error.ctx.command_path if error.ctx else "zckpt"
        return _Failure("UsageError", f"{error.format_message()}\nSee `{command} --help`.", WRONG_USAGE)
    if isinstance(error, errors.UsageError):
        return _Failure("UsageError", _in_terms_of_flags(str(error)), WRONG_USAGE)
    if isinstance(error, errors.CheckpointError):
        public_classes = (cls.__name__ for cls in type(error).__mro__ if cls.__name__ in errors.__all__)
        return _Failure(next(public_classes), _in_terms_of_flags(str(error)), FAILED)
    if isinstance(error, OSError | MemoryError):
        return _Failure("CheckpointError", str(error) or "There is not enough memory.", FAILED)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return _Failure("InternalError", f"This is a bug in zckpt. Please report it with these lines.\n{trace}", FAILED)


def _in_terms_of_flags(message: str) -> str:
    message = _WITH_FLAG.sub(r"\1", message)
    return _KEYWORD.sub(r"--\1", message)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Print a record of zckpt's log as a warning."""
        complain("warning", record.getMessage(), "yellow")


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print warnings as errors are printed, with escapes: they too may quote names from a checkpoint."""
    log = logging.getLogger("zckpt")
    handler = _WarningHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message), "yellow")
            yield
    finally:
        log.removeHandler(handler)
