"""Run a program that calls torchrun, and let its ranks skip the seconds that importing torch takes."""

import sys

_FORKING = """
import os, sys
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PET_RUN_PATH="1", PET_START_METHOD="fork")
import torch._dynamo, torch.distributed.fsdp
"""


def with_forked_ranks(code):
    """Python's arguments to run `code`, in which torchrun forks its ranks. Only Linux can do that safely."""
    return ["-c", _FORKING + code if sys.platform == "linux" else code]
