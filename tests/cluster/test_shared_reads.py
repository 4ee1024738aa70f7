"""The memory of shared reads, on a checkpoint that is larger than the bound."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.support.disk import skip_fsync
from tests.support.ranks import on_ranks

ROWS, COLUMNS = 24_576, 4096


def resident(name):
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_four_ranks_that_pass_400_mb_among_them_stay_under_256_mib_each(tmp_path, monkeypatch, compression):
    skip_fsync(monkeypatch)
    monkeypatch.setenv("ZCKPT_THREADS", "8")
    tile = np.random.default_rng(0).integers(0, 1 << 32, (96, COLUMNS), "uint32")
    zckpt.save(tmp_path / "c", {"w": np.tile(tile, (ROWS // len(tile), 1))}, compression=compression)

    def job(rank):
        first, width = rank * COLUMNS // 4, COLUMNS // 4
        own = np.ones((ROWS, width), "uint32")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        state = {"w": zckpt.Shard(own, shape=(ROWS, COLUMNS), offset=(0, first))}
        zckpt.load(tmp_path / "c", state, reshard=True, share_reads=True)
        extra = resident("VmHWM") - before
        assert (own.reshape(-1, len(tile), width) == tile[:, first : first + width]).all()
        return extra

    assert max(on_ranks(4, job)) < 256 << 20
