"""Reads are checked against the digest that was asked for, and land where they belong."""

import msgspec
import numpy as np
import pytest

import zckpt
from zckpt.engine.chunks.fetch import fetch, plan_reads, read_stored, take_in
from zckpt.engine.chunks.source import Source
from zckpt.engine.state.buffers import Piece, array_buffer
from zckpt.plan.boxes import whole
from zckpt.storage import locate

VALUES = np.arange(700 * 300, dtype=np.int32).reshape(700, 300)


def planned(path, target):
    source = Source.open(locate(path, None))
    return source, plan_reads(source, [("w", [Piece(whole(target.shape), array_buffer(target))])])


def test_a_read_may_name_its_own_digest(tmp_path):
    zckpt.save(tmp_path, {"w": VALUES})
    source, (read,) = planned(tmp_path, np.zeros_like(VALUES))
    read.entry = msgspec.structs.replace(read.entry, sha256=("0" * 64,) * len(read.entry.sha256))
    read.digest = "xxh3"
    fetch(source, [read], "sha256", copy=False)
    read.digest = "sha256"
    with pytest.raises(zckpt.CorruptCheckpointError, match="SHA-256"):
        fetch(source, [read], "xxh3", copy=False)


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_bytes_from_memory_are_checked_before_they_land(tmp_path, compression):
    zckpt.save(tmp_path, {"w": VALUES}, compression=compression)
    target = np.zeros_like(VALUES)
    source, (read,) = planned(tmp_path, target)
    data = read_stored(source, read)
    data[-1] ^= 1
    with pytest.raises(zckpt.CorruptCheckpointError, match="XXH3"):
        take_in(source, read, data, "xxh3", copy=True)
    data[-1] ^= 1
    take_in(source, read, data, "sha256", copy=False)
    assert not target.any()
    take_in(source, read, data, "xxh3", copy=True)
    np.testing.assert_array_equal(target, VALUES)
