"""The compiled modules, fuzzed against Python under AddressSanitizer and UndefinedBehaviorSanitizer.

The AVX-512 kernel's source is built for this processor's own instructions, so it runs everywhere.
ZCKPT_FUZZ=FIRST:STOP runs that range of seeds in place of the usual one.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cluster.compiled import fuzz
from zckpt.engine.chunks import native

ROOT = Path(__file__).parents[3]
HASHES = ROOT / "zckpt/format/hashes"
SANITIZED = ["-O1", "-g", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("gcc") and native.reader),
    reason="needs GCC, on Linux for x86-64 with AVX2",
)


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    gcc = ["gcc", *SANITIZED, "-DWIDE_ANYWHERE", "-I", HASHES, "-I", sysconfig.get_path("include")]
    subprocess.run([*gcc, "-c", *HASHES.glob("*.c")], cwd=folder, check=True)
    own_sources = [ROOT / "zckpt/format/_sha256.c"], (ROOT / "zckpt/engine/chunks/native").glob("*.c")
    for name, sources in zip(fuzz.MODULES, own_sources, strict=True):
        subprocess.run([*gcc, "-shared", *sources, *folder.glob("*.o"), "-o", folder / f"{name}.so"], check=True)
    return folder


@pytest.mark.parametrize(("target", "count"), [("sha256", 2000), ("batches", 600), ("loads", 120)])
def test_the_compiled_code_agrees_with_python_and_keeps_to_its_memory(modules, target, count):
    seeds = range(*map(int, os.environ.get("ZCKPT_FUZZ", f"0:{count}").split(":")))
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, fuzz.__file__, modules, target, str(seeds.start), str(len(seeds))]
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ended.returncode == 0, f"seed {ended.stdout.split()[-1:]}: {ended.stderr[-4000:]}"
    assert len(ended.stdout.split()) == len(seeds)
