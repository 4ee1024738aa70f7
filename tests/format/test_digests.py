import hashlib
import os
import platform
import random
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from zckpt.format import digests

compiled = pytest.mark.skipif(digests.KERNELS is None, reason="the compiled SHA-256 is not built, or cannot run here")
WIDE_FROM = digests.KERNELS and digests.KERNELS.wide_from
DATA = memoryview(random.Random(0).randbytes(3 << 20))


def by_hashlib(data, block):
    return [hashlib.sha256(data[at : at + block]).hexdigest() for at in range(0, len(data), block)]


def test_the_compiled_module_is_in_use_wherever_it_can_be():
    """A build that fails does not fail the install, so it would go unnoticed."""
    cpu = Path("/proc/cpuinfo")
    if not (platform.machine() == "x86_64" and cpu.exists() and "sha_ni" in cpu.read_text().split()):
        pytest.skip("needs Linux on a processor with x86's SHA instructions")
    if not (shutil.which("cc") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("needs a C compiler and Python's headers")
    assert digests.KERNELS is not None


@pytest.mark.parametrize("blocks", [digests.sha256_blocks, digests.sha256_singly], ids=["fastest", "hashlib"])
def test_the_examples_of_the_standard_come_out_right(blocks):
    two_steps = b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"
    assert blocks(memoryview(two_steps + b"abc"), len(two_steps)) == [
        "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1",
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    ]
    million = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"
    assert blocks(memoryview(b"a" * 3_000_000), 1_000_000) == [million] * 3


@compiled
def test_every_pair_of_short_lengths_matches_hashlib():
    for block in range(1, 260):
        for length in (*range(2 * block + 1), 3 * block, 5 * block + 1):
            data = DATA[block % 17 :][:length]  # at every alignment, too
            assert digests.sha256_blocks(data, block) == by_hashlib(data, block), (block, length)


@compiled
@pytest.mark.parametrize("block", [4096 + 16, 256 << 10, 2 << 20, 4 << 20, sys.maxsize])
@pytest.mark.parametrize("length", [8191, 8192, (512 << 10) + 1, len(DATA)])
def test_long_blocks_match_hashlib(block, length):
    assert digests.sha256_blocks(DATA[:length], block) == by_hashlib(DATA[:length], block)


@compiled
def test_a_block_of_more_than_2_to_the_32_bits_matches_hashlib():
    data = memoryview(bytes((1 << 29) + 5))
    assert digests.sha256_blocks(data, len(data)) == by_hashlib(data, len(data))


@compiled
def test_no_byte_outside_the_data_is_read():
    script = """
import ctypes, mmap
from zckpt.format.digests import KERNELS
page, memory = mmap.PAGESIZE, mmap.mmap(-1, 3 * mmap.PAGESIZE)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
for guard in (address, address + 2 * page):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
inside = memoryview(memory)[page : 2 * page]
for length in range(400):
    for block in (16, 64, 100, 192, 1000):
        assert KERNELS.blocks(inside[:length], block) == KERNELS.blocks(inside[page - length :], block)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@compiled
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((b"a", 0, WIDE_FROM), ValueError),
        ((b"a", -1, WIDE_FROM), ValueError),
        ((b"a", 1, 0), ValueError),
        ((b"a", 1, WIDE_FROM, bytearray(2)), ValueError),
        (("a", 1, WIDE_FROM), TypeError),
        ((DATA[::2], 1, WIDE_FROM), BufferError),
    ],
)
def test_the_compiled_module_refuses_wrong_arguments(arguments, error):
    with pytest.raises(error):
        digests.KERNELS.digests(*arguments)


def test_a_checkpoint_is_the_same_to_a_process_without_the_compiled_module(tmp_path):
    script = """
import sys
if sys.argv[1] == "without":
    sys.modules["zckpt.format._sha256"] = None
import numpy, zckpt
zckpt.save(sys.argv[1], {"w": numpy.arange(200_001, dtype="float32")})
assert all(zckpt.verify(path).ok for path in sys.argv[1:])
"""
    for names in (["with"], ["without", "with"]):
        subprocess.run([sys.executable, "-c", script, *names], cwd=tmp_path, check=True)
    assert len({(tmp_path / name / "index/00000.json").read_bytes() for name in os.listdir(tmp_path)}) == 1
