"""The memory of whatever writes a checkpoint from another, as the system counts it."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import zckpt
from tests.cluster.test_shared_reads import resident
from tests.support.disk import skip_fsync
from tests.support.ranks import on_ranks
from zckpt.cli.process import run

WRITERS = {
    # Two tensors have a chunk for each of the 16 threads.
    "save": lambda source, path: zckpt.save(path, {name: zckpt.open(source)["w"] for name in "vw"}),
    "compressing save": lambda source, path: zckpt.save(path, zckpt.open(source).state, compression="lz4"),
    "convert": lambda source, path: zckpt.convert(source, path, compression="none"),
    "average": lambda source, path: run(["average", str(path), str(source), str(source)]),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_compressed_source_that_is_split_by_columns_streams_in_under_256_mib(tmp_path, monkeypatch):
    skip_fsync(monkeypatch)
    monkeypatch.setenv("ZCKPT_THREADS", "16")
    values = np.random.default_rng(0).integers(1 << 29, 1 << 30, (16384, 8192), np.int32).view(np.float32)
    zckpt.save(tmp_path / "whole", {"w": values}, compression="lz4")
    zckpt.reshard(tmp_path / "whole", tmp_path / "columns", world_size=4, axis=1, rechunk=True)

    def extra_memory(write):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        write(tmp_path / "columns", tmp_path / "new")
        return resident("VmHWM") - before

    for name, write in WRITERS.items():
        (extra,) = on_ranks(1, lambda rank, write=write: extra_memory(write))
        assert extra < 256 << 20, name
        assert np.array_equal(zckpt.open(tmp_path / "new")["w"], values)
        shutil.rmtree(tmp_path / "new")
