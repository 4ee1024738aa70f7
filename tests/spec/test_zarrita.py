import os
import subprocess

import pytest

from spec.conformance.run import GOLDEN, HERE, read_json

CASES = ["example", "plain", "zstd", "irregular", "flat", "resharded", "tied", "names", "root", "order"]


@pytest.mark.skipif(not os.environ.get("ZCKPT_ZARRITA"), reason="ZCKPT_ZARRITA does not name a folder with zarrita")
def test_zarrita_reads_the_plain_golden_checkpoints():
    command = ["node", HERE / "zarrita.mjs", os.environ["ZCKPT_ZARRITA"], *CASES]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    count = sum(len(read_json(GOLDEN / f"{name}.json")["tensors"]) for name in CASES)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok"] * count
