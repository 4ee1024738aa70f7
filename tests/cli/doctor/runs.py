"""Run the doctor as real processes. A fault is Python code that runs first, and that the doctor's child inherits."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import zckpt

ROOT = Path(zckpt.__file__).parents[1]
_COLOURS = ("FORCE_COLOR", "TTY_")
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "PMI_", "TORCHELASTIC_")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only a forked child inherits a fault")

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"
_PROGRAM = """
import dataclasses, errno, fcntl, multiprocessing.connection, os, resource, signal, socket, sys, time
import zckpt
from zckpt.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
SUPERVISOR, RANK = os.getpid(), int(os.environ.get("RANK", 0))

def failing(code):
    def fail(*args, **options):
        raise OSError(code, os.strerror(code))
    return fail

def on_file(part, action):
    "Call `action` whenever a file is opened that has `part` in its path."
    sys.addaudithook(lambda event, args: event == "open" and part in str(args[0]) and action())

def limit(name, seconds):
    "Give one check's steps another --timeout, so that a busy machine cannot make the others fail."
    from zckpt.cli.doctor import checks
    def finding(exam, check, real=checks._finding):
        usual = exam.request, exam.timeout
        if check.name == name:
            exam.request, exam.timeout = dataclasses.replace(exam.request, seconds=seconds), 0.75 * seconds
        found = real(exam, check)
        exam.request, exam.timeout = usual
        return found
    checks._finding = finding

def stop_after(name):
    "Leave out the later checks but the last, to save time."
    from zckpt.cli.doctor import checks, supervisor
    def checks_for(request, real=checks.checks_for):
        found = real(request)
        return [*found[: [check.name for check in found].index(name) + 1], found[-1]]
    checks.checks_for = supervisor.checks_for = checks_for

{fault}
main()
"""


def program(fault=""):
    return _PROGRAM.format(fault=fault)


def environment(**more):
    """This process's, without what a launcher or the terminal of the tests themselves has set."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS + _COLOURS)}
    return kept | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"} | {name: str(more[name]) for name in more}


def words(path, *flags):
    return ["doctor", str(path), "--megabytes", "4", "--timeout", "100", *map(str, flags)]


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)

    def __getitem__(self, name):
        return next(check for check in self.report["checks"] if check["name"] == name)

    def named(self, status):
        return [check["name"] for check in self.report["checks"] if check["status"] == status]

    def failure(self, name):
        """The detail and the remedy of the only check that failed."""
        assert (self.status, self.report["ok"], self.named("failed")) == (1, False, [name]), self
        assert self[name]["remedy"]
        return f"{self[name]['detail']} {self[name]['remedy']}"


def run(command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**variables), timeout=250)
    return Run(done.returncode, done.stdout, done.stderr)


def alone(path, *flags, fault="", as_json=True, **variables):
    """One rank, without torch."""
    flags = (*flags, "--json") if as_json else flags
    return run([sys.executable, "-c", WITHOUT_TORCH + program(fault), *words(path, *flags)], **variables)


def reporter(runs, rank=0):
    """The run of the only rank that printed. All must have exited alike."""
    assert [bool(one.out) for one in runs] == [at == rank for at in range(len(runs))], runs
    assert len({one.status for one in runs}) == 1, runs
    return runs[rank]
