"""A Hugging Face folder: `model.safetensors`, or several shards and their index."""

from zckpt.convert.formats.hf_folder.names import KIND
from zckpt.convert.formats.hf_folder.reader import entry_point, read, warn_of_missing_shards
from zckpt.convert.formats.hf_folder.writer import write

__all__ = ["KIND", "entry_point", "read", "warn_of_missing_shards", "write"]
