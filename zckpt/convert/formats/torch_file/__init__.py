"""A file from `torch.save`: a zip with one pickle, and a member for each tensor's storage.

Before torch 1.6 it was a few pickles end to end, followed by the storages. Such files are read too.
"""

from zckpt.convert.formats.torch_file.reader import load, read
from zckpt.convert.formats.torch_file.stand_ins import StandIn, StandIns, first_stand_in, stand_in
from zckpt.convert.formats.torch_file.tensors import part_of
from zckpt.convert.formats.torch_file.writer import write

__all__ = ["StandIn", "StandIns", "first_stand_in", "load", "part_of", "read", "stand_in", "write"]
