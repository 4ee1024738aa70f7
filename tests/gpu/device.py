"""The device that these tests use: "cuda" under `make test-gpu`, and otherwise the CPU, which tests their own code.

Each test runs in processes of its own, since a process that has started CUDA cannot fork one that uses it.
"""

import faulthandler
import os

import pytest
import torch

from tests.support.ranks import on_ranks

DEVICE = os.environ.get("ZCKPT_TEST_DEVICE", "cpu")
IS_CUDA = DEVICE == "cuda"
#: NCCL takes one rank for each GPU.
RANKS = min(2, torch.cuda.device_count()) if IS_CUDA else 2

_RANK_SECONDS = 90

needs_cuda = pytest.mark.skipif(not IS_CUDA, reason="is for `make test-gpu`")


def on_devices(size, function, *, group=True):
    """`function(rank)` in `size` processes, each on its own GPU if there are enough.

    On GPUs their group has NCCL alone. A rank that crashes or hangs prints where it was.
    """

    def run(rank):
        faulthandler.enable()
        faulthandler.dump_traceback_later(_RANK_SECONDS - 10)
        if IS_CUDA:
            torch.cuda.set_device(rank % RANKS)
        return function(rank)

    backend = "nccl" if IS_CUDA else "gloo"
    return on_ranks(size, run, backend=backend if group else None, timeout=_RANK_SECONDS, group_timeout=60)


def on_new_stream():
    """A context in which work goes to a stream that the default one does not wait for."""
    module = torch.get_device_module(DEVICE)
    return module.stream(module.Stream())


def keep_busy():
    """Queue kernels for much longer than it takes to start a save."""
    side = 4096 if IS_CUDA else 8
    matrix = torch.ones(side, side, device=DEVICE)
    product = torch.empty_like(matrix)
    for _ in range(100):
        torch.mm(matrix, matrix, out=product)


def assert_busy():
    assert not (IS_CUDA and torch.cuda.current_stream().query()), "the kernels have ended, so this would show nothing"


def finished(result):
    """The result of `save` or `async_save`."""
    return result.result() if hasattr(result, "result") else result
