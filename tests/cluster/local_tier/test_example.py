"""examples/local_tier.py under torchrun."""

import re
import shutil
import subprocess
import sys

import numpy as np

import zckpt
from tests.cluster.test_long_runs import ROOT, TORCHRUN, python
from tests.support.torchrun import with_forked_ranks


def test_the_example_loses_a_node_and_ends_where_an_undisturbed_run_does(tmp_path):
    torchrun = with_forked_ranks(TORCHRUN)
    a, b, c, d = (tmp_path / name for name in "abcd")
    example = ["examples/local_tier.py", tmp_path / "shared", "--disks"]
    first = [sys.executable, *torchrun, 4, *example, a, b, c, d, "--kill-after=13"]
    killed = subprocess.run(list(map(str, first)), cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert [path.name for path in (tmp_path / "shared").glob("step_*")] == ["step_00000010"], killed.stderr
    shutil.rmtree(b)

    output = python(*torchrun, 3, *example, a, c, d)

    assert re.search(r"after step 13 on 3 ranks; rank 0 read .*'directory': 0", output)
    python(*torchrun, 1, example[0], tmp_path / "alone", "--disks", tmp_path / "e")
    found, expected = (zckpt.open(tmp_path / name / "step_00000020") for name in ("shared", "alone"))
    for name in expected:
        np.testing.assert_allclose(found[name][...], expected[name][...], atol=1e-4)
