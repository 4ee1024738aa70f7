"""The real AVX-512 instructions and the detection of them, on processors that Bochs emulates. No speed is measured.

On Debian or Ubuntu: apt-get install bochs bochs-term bochsbios vgabios
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
HASHES = HERE.parents[2] / "zckpt/format/hashes"
SETTINGS = """
romimage: file={rom}
cpu: model={model}, reset_on_triple_fault=0
memory: guest=4, host=4
display_library: term
speaker: enabled=0
sound: driver=dummy
port_e9_hack: enabled=1
panic: action=fatal
log: log
"""

pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("bochs") and shutil.which("cc")),
    reason="needs Bochs and a C compiler, on Linux for x86-64",
)


@pytest.fixture(scope="module")
def rom(tmp_path_factory):
    """The kernels are optimized as in setup.py."""
    path = tmp_path_factory.mktemp("rom") / "rom"
    sources = [HERE / "rom.S", HERE / "rom.c", HASHES / "cpu.c", *HASHES.glob("sha256*.c")]
    compiling = ["-O3", "-std=gnu11", "-fvisibility=hidden", "-fPIC", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
    linking = ["-nostdlib", "-static", "-T", HERE / "rom.ld", "-Wl,--build-id=none"]
    subprocess.run(["cc", *compiling, "-I", HASHES, *sources, *linking, "-o", path], check=True)
    subprocess.run(["objcopy", "-O", "binary", path], check=True)
    return path


def printed_on(model, rom, folder):
    (folder / "settings").write_text(SETTINGS.format(rom=rom, model=model))
    (folder / "commands").write_text("continue\nquit\n")  # for the debugger, which Debian's build starts in
    command = ["bochs", "-q", "-f", "settings", "-rc", "commands"]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace", "timeout": 120}
    ended = subprocess.run(command, cwd=folder, env=os.environ | {"TERM": "vt100"}, **options)
    lines = [line.split() for line in ended.stdout.splitlines() if line.strip()]
    assert ["done"] in lines, ended.stdout[-1000:] + ended.stderr[-2000:]
    return lines


def data_in_rom():
    seed, data = 0, bytearray()
    for _ in range(40_000):
        seed = (seed * 1664525 + 1013904223) % (1 << 32)
        data.append(seed >> 8 & 255)
    return data


@pytest.mark.parametrize(
    ("model", "has_sha", "has_avx512", "choices"),
    [("tigerlake", 1, 1, {1, 9, 17}), ("corei7_skylake_x", 0, 1, {1}), ("corei7_haswell_4770", 0, 0, set())],
)
def test_each_processor_runs_the_kernels_that_it_has_and_they_match_hashlib(
    rom, tmp_path, model, has_sha, has_avx512, choices
):
    lines = printed_on(model, rom, tmp_path)
    features = [[int(field, 16) for field in line[1:]] for line in lines if line[0] == "features"]
    # Wide registers count only once the operating system saves them.
    assert features == [[0x03, has_sha, 0, 0], [0x07, has_sha, 1, 0], [0xE7, has_sha, 1, has_avx512]]

    data, hashed = data_in_rom(), [line[1:] for line in lines if line[0] == "sha256"]
    assert {int(wide_from, 16) for wide_from, *_ in hashed} == choices
    assert len(hashed) == 820 * len(choices)
    for _, start, length, digest in hashed:
        assert digest == hashlib.sha256(data[int(start, 16) :][: int(length, 16)]).hexdigest()
