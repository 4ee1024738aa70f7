import signal

import pytest

from tests.support.disk import skip_fsync


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    skip_fsync(monkeypatch)


@pytest.fixture
def sigterms():
    """The signals that reach the program's own handler."""
    heard = []
    old = signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
    yield heard
    signal.signal(signal.SIGTERM, old)
