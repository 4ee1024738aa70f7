import gc

import pytest

from tests.torch.tensors.devices.stand_in import StandIn


@pytest.fixture
def kind():
    return "cuda"


@pytest.fixture
def gpu(kind, monkeypatch):
    """The caller is on a stream that is not the default one. There is one thread, so no other's wait can help out."""
    monkeypatch.setenv("ZCKPT_THREADS", "1")
    with StandIn(kind).installed(monkeypatch) as stand_in:
        stand_in.use_new_stream()
        yield stand_in
    if stand_in.runtime.ranges:
        gc.collect()  # while there is a runtime to unregister them with
