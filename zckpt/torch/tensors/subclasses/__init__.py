"""Tensor subclasses that wrap other tensors, and list them with `__tensor_flatten__`."""
