"""`load_pretrained`. Start reading at `protocol.py`."""

from zckpt.integrations.transformers.loading.protocol import load_pretrained

__all__ = ["load_pretrained"]
