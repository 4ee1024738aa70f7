import json
from dataclasses import dataclass

import numpy as np
import pytest

import zckpt
from zckpt.cli.process import run


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def _plain_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and requires its status."""

    def call(*words, status=0):
        outcome = Outcome(run([str(word) for word in words]), *capsys.readouterr())
        assert "Traceback" not in outcome.err
        assert outcome.status == status, outcome
        return outcome

    return call


@pytest.fixture
def small():
    """The checkpoint `small`, of 4 ranks, and the state in it."""
    weight = np.arange(96, dtype=np.float32).reshape(8, 12)
    state = {"model": {"weight": weight, "bias": np.ones(8, np.int64), "tied": weight}, "lr": 0.1}
    zckpt.save("single", state, step=7, metadata={"loss": 0.5})
    zckpt.reshard("single", "small", world_size=4, rechunk=True)
    return state
