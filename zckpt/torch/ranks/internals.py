"""The private options of torch's gloo backend. Every test with several ranks fails if torch changes one."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def gloo_device(address: str) -> Any:
    """A socket that listens on this address, with an I/O thread. `TORCH_GLOO_LAZY_INIT` has no effect on it."""
    backend: Any = dist.ProcessGroupGloo
    return backend.create_device(hostname=address, lazy_init=False)


def gloo_pair(store: dist.Store, rank: int, device: Any, timeout: timedelta) -> Any:
    """A connected group of two, which torch.distributed does not know of."""
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices = [device]
    options._timeout = timeout
    options._threads = 1  # they serve collectives, which zckpt does not use
    return backend(store, rank, 2, options)
