"""A folder from torch.distributed.checkpoint: `.metadata`, and files that hold a `torch.save` for each item.

An item is a plain value, or one chunk of a tensor. `.metadata` says where each lies.
"""

from zckpt.convert.formats.dcp_folder.reader import read
from zckpt.convert.formats.dcp_folder.writer import KIND, write

__all__ = ["KIND", "read", "write"]
