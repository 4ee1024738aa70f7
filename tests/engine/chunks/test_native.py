"""The compiled reader gives what the Python one gives, and leaves every fault to it."""

import contextlib
import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zckpt
from tests.support.disk import skip_fsync
from zckpt.engine.chunks import blocks, native
from zckpt.format import digests

pytestmark = pytest.mark.skipif(
    native.reader is None or digests.KERNELS is None, reason="the compiled modules are not built, or cannot run here"
)
VALUES = np.random.default_rng(0).integers(0, 1 << 31, (1100, 10, 100), np.int32)
BLOCK = 256 << 10


@pytest.fixture(autouse=True, params=["mapped", "read"])
def _way_of_reading(request, monkeypatch):
    skip_fsync(monkeypatch)
    monkeypatch.setattr(native, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(native.reader, "is_worth_mapping", lambda path: request.param == "mapped")


@pytest.fixture
def left_to_python(monkeypatch):
    names, take = [], blocks.BlockReader.take
    monkeypatch.setattr(
        blocks.BlockReader, "take", lambda self, read, copy: names.append(read.name) or take(self, read, copy)
    )
    return names


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("box", "is_padded", "is_native"),
    [
        (np.s_[0:1100, 0:10, 0:100], False, True),
        (np.s_[101:907, 0:10, 0:100], False, True),
        (np.s_[0:1100, 3:8, 0:100], False, True),
        (np.s_[5:1000, 3:4, 7:90], False, True),
        (np.s_[0:1100, 0:10, 0:100], True, True),
        (np.s_[0:1100, 0:10, 7:90], False, False),
    ],
    ids=["whole", "rows", "columns", "thin columns", "rows with gaps", "last axis"],
)
def test_a_box_lands_in_its_place_and_nowhere_else(tmp_path, left_to_python, packed, box, is_padded, is_native):
    zckpt.save(tmp_path, {"first": np.ones(333, np.uint8), "w": VALUES}, packed=packed)
    rows, height, width = VALUES[box].shape
    memory = np.full((rows + 2, height + is_padded, width), -1, np.int32)
    expected = memory.copy()
    expected[1:-1, :height] = VALUES[box]
    shard = zckpt.Shard(memory[1:-1, :height], shape=VALUES.shape, offset=[side.start for side in box])
    zckpt.load(tmp_path, {"first": np.zeros(333, np.uint8), "w": shard})
    np.testing.assert_array_equal(memory, expected)
    assert (not left_to_python) == is_native


def test_small_chunks_share_a_call_and_the_tiny_ones_go_to_python(tmp_path, monkeypatch, left_to_python):
    saved = {f"w{size}": VALUES.reshape(-1)[size : 2 * size].copy() for size in (60, *range(61, 3000, 100))}
    zckpt.save(tmp_path, saved)
    monkeypatch.setenv("ZCKPT_THREADS", "2")
    sizes, run = [], native.reader.run
    monkeypatch.setattr(native.reader, "run", lambda jobs, *rest: sizes.append(len(jobs)) or run(jobs, *rest))
    loaded = {name: np.zeros_like(values) for name, values in saved.items()}
    zckpt.load(tmp_path, loaded)
    np.testing.assert_equal(loaded, saved)
    assert (len(sizes), max(sizes), left_to_python) == (4, 16, ["w60"])


def test_a_process_with_few_free_descriptors_opens_fewer_files_at_once(tmp_path, monkeypatch, left_to_python):
    saved = {f"w{number}": VALUES[number] for number in range(40)}
    loaded = {name: np.zeros_like(values) for name, values in saved.items()}
    zckpt.save(tmp_path, saved)
    monkeypatch.setenv("ZCKPT_THREADS", "2")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as held:
        files = [held.enter_context(open(os.devnull)) for _ in range(200)]
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files[-1].fileno() + 10, limits[1]))
        zckpt.load(tmp_path, loaded)
    np.testing.assert_equal(loaded, saved)
    assert not left_to_python


@pytest.mark.parametrize("place", [0, 5 * BLOCK + 1, -1])
@pytest.mark.parametrize(("verify", "digest"), [("full", "SHA-256"), ("fast", "XXH3")])
def test_a_flipped_bit_is_named(tmp_path, verify, digest, place):
    zckpt.save(tmp_path, {"w": VALUES})
    file = largest_file(tmp_path)
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)
    loaded = np.zeros_like(VALUES)
    with pytest.raises(zckpt.CheckpointError, match=f"byte {place % len(data) // BLOCK * BLOCK} .* {digest}"):
        zckpt.load(tmp_path, {"w": loaded}, verify=verify)
    assert loaded.any() == (verify == "fast")


@pytest.mark.parametrize("verify", ["full", "fast"])
def test_a_file_that_is_cut_short_after_it_was_opened_is_an_error(tmp_path, monkeypatch, verify):
    zckpt.save(tmp_path, {"w": VALUES})
    run, file = native.reader.run, largest_file(tmp_path)
    monkeypatch.setattr(native.reader, "run", lambda *arguments: os.truncate(file, 3 * BLOCK) or run(*arguments))
    with pytest.raises(zckpt.CheckpointError, match=f"wrong size: it ends after {3 * BLOCK} bytes"):
        zckpt.load(tmp_path, {"w": np.zeros_like(VALUES)}, verify=verify)
    assert sys.platform != "linux" or str(file) not in open("/proc/self/maps").read()  # noqa: SIM115


@pytest.mark.parametrize(
    ("job", "targets", "block"),
    [
        ((-1, 300, 0), [], BLOCK),
        ((0, 0, 0), [], BLOCK),
        ((0, BLOCK + 240, 0), [], BLOCK),
        ((0, 300, 0), [], 0),
        ((0, 300, 0), [], BLOCK + 1),
        ((0, 300, 1), [], BLOCK),
        ((0, 300, -1), [], BLOCK),
        ((0, 300, 1), [(np.zeros(0), 0, 0)], BLOCK),
        ((0, 300, 1), [(np.zeros(8)[::2], 0, 0)], BLOCK),
        ((0, 300, 1), [(np.zeros((4, 4)).T, 0, 32)], BLOCK),
        ((0, 300, 1), [(np.zeros((4, 4)), 0, 31)], BLOCK),
        ((0, 300, 1), [(np.zeros((4, 4)), 0, 1 << 62)], BLOCK),
        ((0, 300, 1), [(np.frombuffer(bytes(8)), 0, 0)], BLOCK),
    ],
)
def test_the_compiled_module_refuses_wrong_arguments(job, targets, block):
    with pytest.raises(ValueError, match=r"range|block|rows|read-only"):
        native.reader.run([(-1, *job)], targets, block, 0, memoryview(bytearray(BLOCK)), False)


@pytest.mark.parametrize("digest", ["sha256", "xxh3"])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_digests_are_those_of_the_target_while_the_file_changes(tmp_path, digest, shift):
    changing, stop = np.memmap(tmp_path / "file", np.uint8, "w+", shape=3 * BLOCK + 1030), threading.Event()
    target = np.zeros(len(changing) + shift, np.uint8)[shift:]
    wide_from = digests.KERNELS.wide_from if digest == "sha256" else 0
    in_python = digests.sha256_singly if digest == "sha256" else digests.xxh3_blocks

    def change():
        while not stop.is_set():
            np.add(changing, 1, out=changing)

    with open(tmp_path / "file", "rb") as file, ThreadPoolExecutor(1) as pool:
        pool.submit(change)
        job, scratch = (file.fileno(), 0, len(target), 1), memoryview(bytearray(4 * BLOCK))
        try:
            for _ in range(10):
                may_map = native.reader.is_worth_mapping(b"")
                found = native.reader.run([job], [(target, 0, 0)], BLOCK, wide_from, scratch, may_map)
                assert found.hex() == "".join(in_python(target.data, BLOCK))
        finally:
            stop.set()
