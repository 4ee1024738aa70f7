"""The command as a real process: signals, pipes, terminals and imports."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import typer

import zckpt
from tests.cli.files import contents, flip
from zckpt.cli.commands import app

ROOT = Path(zckpt.__file__).parents[1]
ZCKPT = [sys.executable, "-m", "zckpt"]
# Sends the process a real signal at a known point: when chunks have been opened or linked 30 times.
SIGNALLED = """
import itertools, os, re, signal, sys, time
from zckpt.cli import main, signals
number, calls = int(sys.argv.pop(1)), itertools.count()
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
def hook(event, args):
    if event in ("open", "os.link") and re.search(r"c\\.\\d", str(args[0])) and next(calls) == 30:
        os.kill(os.getpid(), number)
        while number != signal.SIGHUP and signals.received() is None:  # else this thread might finish all the work
            time.sleep(0.001)
    if event == "os.rmdir" and signals.received():  # again, during the clean-up
        os.kill(os.getpid(), number)
sys.addaudithook(hook)
main()
"""
HOSTILE = "[bold red]x[/]\x1b[2J\x9b31m\x07\r\n\u202e:smile:"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def signalled(number, *words):
    zckpt.save("src", {f"t{at}": np.full(100, at) for at in range(40)})
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"ZCKPT_THREADS": "2"})


@pytest.mark.parametrize(
    ("number", "line"),
    [
        (signal.SIGINT, "reshard src new --world-size 2"),
        (signal.SIGTERM, "reshard src old --world-size 2 --rechunk --overwrite"),
        (signal.SIGINT, "convert src new.safetensors"),
        (signal.SIGTERM, "convert src new --packed"),
    ],
)
def test_a_signal_leaves_nothing_half_written(number, line):
    zckpt.save("old", {"x": np.ones(1)})
    before = contents("old")
    done = signalled(number, *line.split())
    assert (done.returncode, done.stdout) == (-number, "")
    assert re.fullmatch("interrupted: Nothing half-written .*\n", done.stderr)
    assert sorted(os.listdir()) == ["old", "src"]
    assert contents("old") == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_copy_says_that_it_can_resume_and_does(cli, number):
    done = signalled(number, "copy", "src", "new", "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["type"]) == (-number, "Interrupted")
    assert "resume" in done.stderr
    assert [name for name in os.listdir() if not name.startswith(".")] == ["src"]
    kept = {path.parent.name: path for path in Path().glob(".*/**/c.0") if path.stat().st_size == 800}
    assert 0 < len(kept) < 40
    for name, path in kept.items():
        os.link(path, f"kept-{name}")
    cli("copy", "src", "new")
    assert all(os.path.samefile(f"kept-{name}", f"new/arrays/{name}/c.0") for name in kept)
    assert zckpt.verify("new").ok
    assert not list(Path().glob(".*"))


def test_a_signal_that_the_parent_ignores_stays_ignored():
    assert signalled(signal.SIGHUP, "copy", "src", "new").returncode == 0
    assert zckpt.verify("new").ok


@pytest.mark.parametrize(("line", "status"), [("info small", 0), ("verify small --json", 1), ("--help", 0)])
def test_a_closed_pipe_is_no_error_and_keeps_the_status(small, line, status):
    flip("small/arrays/model/weight/c.1.0")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([*ZCKPT, *line.split()], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (status, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_a_failure(small):
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*ZCKPT, "info", "small", "--json"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_no_command_imports_torch_or_zarr(small):
    lines = ["--version", "info small", "ls .", "verify small", "diff small single", "stats small", "copy small a"]
    lines += ["reshard small b --world-size 2", "convert small c.safetensors", "prune . --keep 1"]
    script = (
        "import sys; from zckpt.cli.process import run\n"
        f"assert not any(run(line.split()) for line in {lines})\n"
        "assert not (found := {'torch', 'zarr', 'obstore', 'rich.progress'} & sys.modules.keys()), found"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"zckpt {zckpt.__version__}\n")


def on_terminal(*words, **environment):
    """All that the command writes to a terminal of 80 columns."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    environment = os.environ | {"TERM": "xterm-256color", "PYTHONIOENCODING": "utf-8"} | environment
    output = b""
    with subprocess.Popen([*ZCKPT, *words], stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            while data := os.read(ours, 1 << 16):
                output += data
    os.close(ours)
    return output.decode()


def test_a_progress_bar_appears_on_a_terminal_only(cli, small, monkeypatch):
    assert "Verifying" in on_terminal("verify", "small")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert cli("verify", "small").err == ""


def test_each_rank_has_its_colour_on_a_terminal_unless_that_is_unwanted(small):
    cells = re.findall(r"48;5;(\d+)m (\d) ", on_terminal("info", "small", "model/weight"))
    assert [rank for _, rank in cells] == list("0123")
    assert len({colour for colour, _ in cells}) == 4
    assert "48;5;" not in on_terminal("info", "small", "model/weight", NO_COLOR="1")


def test_a_terminal_without_unicode_gets_ascii():
    zckpt.save("a", {"größe": np.ones(3)})
    output = on_terminal("info", "a", "größe", PYTHONIOENCODING="ascii")
    assert output.isascii()
    assert r"gr\xf6\xdfe" in output


@pytest.mark.parametrize("is_styled", [False, True])
def test_names_and_metadata_are_never_markup_or_escape_codes(cli, monkeypatch, is_styled):
    if is_styled:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("COLUMNS", "500")
    folder = "run/" + HOSTILE.replace("/", "")
    for path, at in ((folder, 0), ("b", 1)):
        state = {HOSTILE: np.full(2, np.nan if at else 0), f"{HOSTILE}!": HOSTILE * at}
        zckpt.save(path, state, metadata={HOSTILE: HOSTILE * at})
    outcomes = [cli("info", folder), cli("info", folder, HOSTILE), cli("stats", "b"), cli("ls", "run")]
    outcomes += [
        cli("diff", folder, "b", status=1),
        cli("info", folder, "bold", status=2),
        cli("copy", "b", folder + "2"),
    ]
    outcomes += [cli("info", folder, "--json"), cli("ls", "run", f"--{HOSTILE}", status=2)]
    flip(next(Path(folder).glob("arrays/*/c.0")))
    outcomes += [cli("verify", folder, status=1), cli("stats", folder, status=1), cli("copy", folder, "c", status=1)]
    for outcome in outcomes:
        text = outcome.out + outcome.err
        text = re.sub(r"\x1b\[[0-9;]*m", "", text) if is_styled else text
        assert "[bold red]x[" in text
        assert text.replace("\n", "").isprintable()
        assert not re.search(r"^(\\u202e|:smile)", text, re.MULTILINE)


@pytest.mark.parametrize(
    "line",
    ["info no", "ls no", "verify no", "diff no no", "stats no", "copy no b", "convert no b", "prune no --keep 1"],
)
def test_a_missing_source_is_a_failure_that_scripts_can_read(cli, line):
    outcome = cli(*line.split(), "--json", status=1)
    assert outcome.json["error"]["type"] == "CheckpointNotFoundError"
    assert outcome.err == f"error: {outcome.json['error']['message']}\n"


@pytest.mark.parametrize("line", ["frobnicate", "info", "info a --nope", "info ftp://a", "convert a b --to zip"])
def test_wrong_usage_exits_with_2(cli, line):
    assert cli(*line.split(), status=2).out == ""
    assert cli(*line.split(), "--json", status=2).json["error"]["type"] == "UsageError"


def test_the_manual_has_every_command_and_flag_and_no_other():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    commands = typer.main.get_command(app).commands
    assert set(commands) == set(re.findall(r"^## `zckpt (\w+)", manual, re.MULTILINE))
    params = [param for command in commands.values() for param in command.params]
    flags = {flag for param in params for flag in param.opts + param.secondary_opts if flag.startswith("--")}
    assert flags | {"--version", "--help"} == set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", manual))
