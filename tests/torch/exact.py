"""Compare states bit for bit, and copy them out of reach of a load."""

import numpy as np
import torch
from torch.distributed.tensor import DTensor


def frozen(value):
    """A value as plain data that is equal only if types, dtypes, shapes and bits are. DTensors give their own part."""
    if isinstance(value, DTensor):
        return "DTensor", str(value.placements), frozen(value.to_local())
    if isinstance(value, torch.Tensor):
        plain = value.detach().resolve_conj().resolve_neg()
        if plain.dtype == torch.float4_e2m1fn_x2:
            plain = plain.view(torch.uint8)  # torch 2.8 cannot copy this type
        dense = plain.cpu().clone(memory_format=torch.contiguous_format)
        return str(value.dtype), tuple(value.shape), dense.flatten().view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tobytes()
    if hasattr(value, "state_dict"):
        return frozen(value.state_dict())
    if isinstance(value, dict):
        return type(value).__name__, {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [frozen(item) for item in value]
    return repr(value)
