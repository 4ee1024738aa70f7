"""`make test-gpu` has no GPU here, so its tests and its benchmark run on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, "-m", "tests.gpu", *arguments]
    return subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_fails_and_says_why():
    done = command()
    assert done.returncode == 1
    assert "There is no GPU to test" in done.stderr


def test_its_tests_and_its_benchmark_run_on_the_cpu():
    done = command("--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| zckpt.async_save |" in done.stdout
    assert "| load: zckpt, verified |" in done.stdout
