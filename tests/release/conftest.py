"""The last release, taken from git, and ways to run a program on it or on today's package."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.pages import ROOT
from tests.support.torchrun import with_forked_ranks

LAST_RELEASE = "a14c026"
# The demo's way to run torchrun, which by itself would listen on every interface.
TORCHRUN = f"import runpy, sys; sys.exit(runpy.run_path({str(ROOT / 'examples/demo.py')!r})['torchrun'](*sys.argv[1:]))"


@dataclass(frozen=True)
class Package:
    """One version of zckpt, which lies in `folder`. Programs run in `cwd`, where they can import no other."""

    folder: Path
    cwd: Path

    def python(self, *arguments, status=0):
        command = [sys.executable, *map(str, arguments)]
        environment = {**os.environ, "PYTHONPATH": str(self.folder), "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, cwd=self.cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def torchrun(self, ranks, *arguments):
        return self.python(*with_forked_ranks(TORCHRUN), ranks, *arguments)


@pytest.fixture(scope="session")
def old_tree(tmp_path_factory):
    """The files of the last release. A clone without that commit fails here: a skip would pass for a check."""
    folder = tmp_path_factory.mktemp("tree")
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def old_installation(old_tree, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, old_tree], check=True
    )
    return folder


@pytest.fixture
def old(old_installation, tmp_path):
    return Package(old_installation, tmp_path)


@pytest.fixture
def today(tmp_path):
    return Package(ROOT, tmp_path)
