"""A copy inside the store whose answer is lost. A gateway gives up on a long one, and the store still finishes it."""

from urllib.parse import unquote

import numpy as np
import pytest

import zckpt
from tests.support.places import Place
from zckpt.format import compression

SAVED = {"w": np.random.default_rng(0).integers(0, 16, 1 << 18, np.uint8)}


@pytest.fixture
def run(proxy):
    """It has the checkpoint `base`. Each copy is answered with 500."""
    run = Place(proxy.address.new_url(), proxy.address)
    zckpt.save((run / "base").url, SAVED, compression="zstd", **run.options)
    proxy.rule = lambda request: "500" if "x-amz-copy-source" in request.headers else None
    return run


def finish_the_copies(proxy, s3):
    copies = {(one.headers["x-amz-copy-source"], one.path) for one in proxy.requests if one.fault}
    assert copies
    for source, target in copies:
        s3.put(f"s3:/{target}", s3.get(f"s3://{unquote(source)}"))


def test_a_copy_that_lands_after_the_commit_changes_nothing(run, proxy, s3, monkeypatch):
    monkeypatch.setitem(compression.LEVELS, "zstd", 9)  # as with Blosc's threads, new frames come out otherwise
    zckpt.save((run / "new").url, SAVED, compression="zstd", base=(run / "base").url, **run.options)
    finish_the_copies(proxy, s3)
    np.testing.assert_array_equal(zckpt.open((run / "new").url, **run.options)["w"][...], SAVED["w"])


def test_nothing_is_committed_that_a_late_copy_of_a_damaged_object_could_spoil(run):
    zckpt.save((run / "damaged").url, SAVED, **run.options)
    (run / "damaged").damage()
    with pytest.raises(zckpt.CheckpointError, match="may still copy"):
        zckpt.save((run / "new").url, SAVED, base=(run / "damaged").url, **run.options)
    assert not (run / "new").storage.holds_checkpoint()
