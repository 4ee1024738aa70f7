"""`make test-gpu`: the tests of this folder and then the GPU benchmark, in under 8 minutes and without a network."""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEEDED = ("torch", "numpy", "ml_dtypes", "msgspec", "xxhash", "pytest", "cloudpickle")
TEST_SECONDS, BENCHMARK_SECONDS = 220, 220
# Once it is interrupted, pytest reports the failures so far.
REPORT_SECONDS = 10


def require_packages() -> None:
    missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install that, or name another Python with PYTHON=.")


def describe_gpus() -> str:
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"There is no GPU to test: torch {torch.__version__} in {sys.executable} finds no CUDA device. Check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES, or name a Python whose torch has CUDA with PYTHON=."
        )
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"


def passes(arguments: list[str], device: str, seconds: int) -> bool:
    """Run a module of Python, and end it and its ranks when its time is up."""
    only_this_machine = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    environment = os.environ | only_this_machine | {"ZCKPT_TEST_DEVICE": device, "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, start_new_session=True)
    try:
        return process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        print(f"{arguments[0]} did not finish within {seconds} s.", file=sys.stderr)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(REPORT_SECONDS)
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries this command, at small size"
    )
    device = parser.parse_args().device
    require_packages()
    if device == "cuda":
        print(describe_gpus(), flush=True)
    # The suite's own conftest.py needs packages that these tests do not.
    tests = passes(["pytest", "--noconftest", "--tb=short", "--durations=3", "tests/gpu"], device, TEST_SECONDS)
    size = ["--small"] if device == "cpu" else []
    benchmark = passes(["benchmarks.gpu", "--device", device, *size], device, BENCHMARK_SECONDS)
    if not (tests and benchmark):
        sys.exit("The benchmark failed." if tests else "Tests failed.")


if __name__ == "__main__":
    main()
