"""A small file on each node that only holds space.

Old steps may go only after a new ledger is written, so without it a disk with no free byte could never rotate.
"""

import contextlib
import os
import secrets

from zckpt.engine.tier.ledger import LEDGER
from zckpt.storage.base import Storage

_RESERVE = ".zckpt-reserve"
_RESERVE_BYTES = 64 << 10


def hold_reserve(local: Storage) -> None:
    """Keep room for a ledger and the start of an attempt, if the disk has it to spare."""
    with contextlib.suppress(OSError):
        wanted = _reserve_bytes(local)
        has_enough = os.path.exists(local.child(_RESERVE).url) and local.size(_RESERVE) >= wanted - _RESERVE_BYTES // 2
        if not has_enough and not _has_less_than(local, 2 * wanted):
            local.put(_RESERVE, secrets.token_bytes(wanted))  # zeros take no room where a file system compresses


def release_reserve_if_full(local: Storage) -> None:
    """Before a ledger is written."""
    with contextlib.suppress(OSError):
        if _has_less_than(local, _reserve_bytes(local)):
            os.unlink(local.child(_RESERVE).url)


def _reserve_bytes(local: Storage) -> int:
    return _RESERVE_BYTES + local.size(LEDGER)


def _has_less_than(local: Storage, nbytes: int) -> bool:
    free = local.free_bytes()
    return free is not None and free < nbytes
