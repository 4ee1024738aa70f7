"""Join the engine with torch, in a process that has imported it."""

import sys

from zckpt.engine.state.adapter import Runtime


def current_runtime() -> Runtime:
    """Whoever has torch objects or ranks has imported torch, so zckpt never needs to."""
    if sys.modules.get("torch") is None:
        return Runtime()
    from zckpt.torch.runtime import TorchRuntime

    return TorchRuntime()
