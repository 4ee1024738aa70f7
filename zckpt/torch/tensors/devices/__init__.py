"""Tensors on GPUs and other devices: their addresses, the order of their copies, and pinned host memory."""
