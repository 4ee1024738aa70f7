import pytest

import zckpt
from tests.storage.readonly.samples import STATE
from tests.support.web import WebServer
from zckpt.storage.remote import retries


@pytest.fixture(autouse=True)
def short_pauses_and_no_proxy(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_PAUSES_IF_BROKEN", [0.001] * 4)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def web(tmp_path):
    """It serves `tmp_path`, which has a checkpoint `plain` and a packed one, `packed`."""
    zckpt.save(tmp_path / "plain", STATE)
    zckpt.save(tmp_path / "packed", STATE, packed=True)
    with WebServer(tmp_path) as server:
        yield server
