"""Jobs whose ranks belong to another runtime than torch.distributed.

zckpt cannot talk to those ranks, so each would save as rank 0 of 1, and they would overwrite one another. Loads are
not affected: each process reads what it asks for.

Only `jax.distributed` is refused. Its processes all run one program on pieces of the same arrays. Under MPI, Horovod
and the like it is usual for rank 0 alone to save, or for each rank to save to a path of its own. Both are right, and
from inside one process they look just like the mistake.
"""

import os
import sys

from zckpt.errors import UsageError

_OVERRIDE = "ZCKPT_SAVE_ALONE"


def require_no_other_ranks() -> None:
    """Before a save without other ranks: raise UsageError if this process is one of several under jax.distributed."""
    # Importing JAX, or asking it for `process_count`, would start its backends.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or getattr(state, "client", None) is None:
        return
    processes = getattr(state, "num_processes", None) or 1
    if processes > 1 and os.environ.get(_OVERRIDE) != "1":
        raise UsageError(
            f"This process is one of {processes} under jax.distributed, but zckpt finds other ranks only through "
            "torch.distributed. Each process would save as rank 0 of 1, and they would overwrite one another. If "
            f"only one process saves, or each saves to a path of its own, set {_OVERRIDE}=1."
        )
