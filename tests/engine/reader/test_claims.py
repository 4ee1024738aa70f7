"""Sealed manifests that claim far more than their files hold, through every reader and command."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import zarr  # noqa: F401 (so that importing it does not count as memory of a read)

import zckpt
from tests.engine.samples import Forgery
from zckpt.cli.process import run
from zckpt.format import limits
from zckpt.format.names import chunk_key


def many_chunks(forgery):
    """The first and the last of them are there."""
    [first] = forgery.entries("t")
    forgery.claim("t", [4 * 2**24], [4])
    last = first | {"chunk": [2**24 - 1], "file": chunk_key("arrays/t", [2**24 - 1])}
    shutil.copy(forgery.path / first["file"], forgery.path / last["file"])
    forgery.parts[0]["arrays"]["arrays/t"].append(last)


def many_regions(forgery):
    forgery.claim("t", [2**20], [4])
    forgery.manifest["layouts"][-1] |= {"cuts": [[[1, 2**20]]], "ranks": [[0, 0, 1, 2**20]]}


def one_huge_chunk(forgery):
    """Its entry is complete, and its file is short."""
    [entry] = forgery.entries("t")
    blocks = 1024
    size = blocks * limits.MAX_BLOCK_BYTES
    forgery.claim("t", [size], [size])
    forgery.manifest["block_size"] = limits.MAX_BLOCK_BYTES
    entry.update(length=size, sha256=entry["sha256"] * blocks, xxh3=entry["xxh3"] * blocks)


def tiny_frames(forgery):
    """Every chunk is listed, and all are the same few bytes of a pack."""
    [entry] = forgery.entries("t")
    size = limits.MAX_COMPRESSED_CHUNK_BYTES
    forgery.claim("t", [64 * size], [size])
    forgery.parts[0]["arrays"]["arrays/t"] = [entry | {"chunk": [at]} for at in range(64)]


def forged(path, forge):
    options = {"packed": True, "compression": "zstd"} if forge is tiny_frames else {}
    zckpt.save(path, {"t": np.ones(4, "uint8")}, **options)
    forge(forgery := Forgery(path))
    forgery.write()
    return path


@pytest.fixture
def _little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


@pytest.mark.usefixtures("_little_memory")
@pytest.mark.parametrize("forge", [many_chunks, many_regions, one_huge_chunk, tiny_frames])
def test_zarr_is_refused_the_array_before_it_can_allocate_it(tmp_path, forge):
    path = forged(tmp_path / "c", forge)
    with pytest.raises(zckpt.CorruptCheckpointError, match="claims"):
        zckpt.open(path).zarr()["t"]
    assert not zckpt.verify(path, quick=True)


@pytest.mark.usefixtures("_little_memory")
@pytest.mark.parametrize("forge", [many_chunks, many_regions])
def test_nothing_lists_chunks_or_regions_that_are_only_claimed(tmp_path, capsys, forge):
    ckpt = zckpt.open(forged(tmp_path / "c", forge))
    for read in (lambda: ckpt.read_rank(0), ckpt.references, lambda: ckpt["t"] == 0):
        with pytest.raises(zckpt.CorruptCheckpointError):
            read()
    for command, *rest in (["info", "t"], ["info", "--world-size", "2"], ["stats"], ["diff", ckpt.path]):
        assert run([command, ckpt.path, *rest, "--json"]) == 1
        assert json.loads(capsys.readouterr().out)["error"]["type"] == "CorruptCheckpointError"
    assert run(["info", ckpt.path]) == 0


@pytest.mark.usefixtures("_little_memory")
def test_a_million_regions_are_listed_only_for_a_tensor_that_exists(tmp_path):
    with pytest.raises(zckpt.CorruptCheckpointError, match="claims"):
        zckpt.open(forged(tmp_path / "c", many_regions)).regions("t")


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_large_tensor_that_lost_files_still_reads_around_them(tmp_path, compression):
    zckpt.save(tmp_path / "one", {"t": np.zeros(17 << 20, "uint8")}, compression=compression)
    zckpt.reshard(tmp_path / "one", tmp_path / "c", world_size=4, rechunk=True)
    (tmp_path / "c/index/00000.json").unlink()
    for chunk in (1, 3):
        (tmp_path / f"c/arrays/t/c.{chunk}").unlink()
    array = zckpt.open(tmp_path / "c").zarr()["t"]
    assert array[2 * array.chunks[0]] == 0
