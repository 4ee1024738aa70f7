"""One safetensors file: a length, a JSON header, and the tensors' bytes end to end.

The safetensors library writes only tensors that are in memory whole, and reads bfloat16 only with torch.
"""

from zckpt.convert.formats.safetensors_file.reader import read
from zckpt.convert.formats.safetensors_file.writer import write

__all__ = ["read", "write"]
