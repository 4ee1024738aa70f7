"""Peak memory while a large checkpoint is converted to another format and back. Linux only.

    python benchmarks/convert_memory.py [--gigabytes 4] [--formats safetensors ...] [--folder DIR]

Three fifths of the checkpoint are one tensor. Each conversion runs in a process of its own. Its private memory
(anonymous, shared and swapped pages) is sampled every millisecond; the kernel's high-water mark of resident memory,
which misses nothing and also counts mapped files, stands beside it. The disk needs room for three copies.
"""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import zckpt

TARGET_MIB = 512
COLUMNS = 4096
CHILD = """
import sys, zckpt
zckpt.convert(sys.argv[1], sys.argv[2], to=sys.argv[3])
print(open("/proc/self/status").read())
"""


def make_checkpoint(path: Path, gigabytes: float) -> None:
    """The tensors are overlapping views of a little noise, so that every row differs and none is in memory."""
    rows = int(gigabytes * 1e9) // (4 * COLUMNS)
    noise = np.random.default_rng(0).random(rows + COLUMNS, dtype=np.float32)
    table = np.lib.stride_tricks.sliding_window_view(noise, COLUMNS)[:rows]
    large = rows * 3 // 5
    layers = {f"layers.{number}.weight": part for number, part in enumerate(np.array_split(table[large:], 100))}
    zckpt.save(path, {"model": {"embed.weight": table[:large], **layers}}, step=1000)


def digest(path: Path) -> str:
    total = hashlib.sha256()
    for name, tensor in zckpt.open(path).items():
        total.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        for row in range(0, tensor.shape[0], 2048):
            total.update(tensor[row : row + 2048])
    return total.hexdigest()


def mebibytes(status: str, fields: str) -> float:
    return sum(map(int, re.findall(rf"^(?:{fields}):\s+(\d+) kB", status, re.MULTILINE))) / 1024


def measure(src: Path, dst: Path, to: str) -> tuple[float, float]:
    """The peaks of private and of resident memory."""
    private = 0.0
    with subprocess.Popen([sys.executable, "-c", CHILD, src, dst, to], stdout=subprocess.PIPE, text=True) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            private = max(private, mebibytes(status, "RssAnon|RssShmem|VmSwap"))
            time.sleep(0.001)
        resident = mebibytes(child.communicate()[0], "VmHWM")
    if child.returncode:
        sys.exit(f"The conversion to {to} failed.")
    return private, resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument(
        "--formats", nargs="+", default=["safetensors"], choices=["safetensors", "hf", "npz", "torch", "dcp"]
    )
    parser.add_argument("--folder", help="where the files go; by default the temporary folder")
    options = parser.parse_args()
    worst = 0.0
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source, work = Path(folder, "source"), Path(folder, "work")
        make_checkpoint(source, options.gigabytes)
        expected = digest(source)
        print(zckpt.open(source), f"\n{'conversion':24}{'private MiB':>14}{'resident MiB':>14}")
        for other in options.formats:
            for label, src, dst, to in (
                (f"zckpt -> {other}", source, work / "foreign", other),
                (f"{other} -> zckpt", work / "foreign", work / "back", "zckpt"),
            ):
                private, resident = measure(src, dst, to)
                worst = max(worst, private)
                print(f"{label:24}{private:14.0f}{resident:14.0f}", flush=True)
            if digest(work / "back") != expected:
                sys.exit(f"The round trip through {other} changed a value.")
            shutil.rmtree(work)
    verdict = "met" if worst < TARGET_MIB else "missed"
    print(f"Every round trip is bit for bit. The target of {TARGET_MIB} MiB is {verdict}.")
    sys.exit(worst >= TARGET_MIB)


if __name__ == "__main__":
    main()
