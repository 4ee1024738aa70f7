"""What a rank pays for being one of many."""

import numpy as np
import psutil
import pytest

import zckpt
from tests.support.disk import skip_fsync
from tests.support.ranks import on_ranks
from zckpt.plan.sharing import turns

RANKS = 64
ROWS = 1000


def sockets():
    return len(psutil.Process().net_connections("all"))


def test_64_ranks_save_and_restore_with_at_most_24_new_sockets_each(tmp_path):
    def job(rank):
        skip_fsync(pytest.MonkeyPatch())
        turns.TURN_BYTES = 256 << 10  # so that every rank fetches a part of the replicated tensor
        before = sockets()
        # Uneven rows make ranks send slivers.
        cuts = [0, *(ROWS * at // RANKS + 3 * (-1) ** at for at in range(1, RANKS)), ROWS]
        rows = np.arange(ROWS * 64.0).reshape(ROWS, 64)[cuts[rank] : cuts[rank + 1]]
        replicated = np.arange(4 << 20, dtype="int32")

        def state_of(rows, replicated):
            return {"rows": zckpt.Shard(rows, shape=(ROWS, 64), offset=(cuts[rank], 0)), "replicated": replicated}

        # `every_seconds` makes the manager vote on connections of its own.
        with zckpt.CheckpointManager(tmp_path, every_seconds=1e-9) as run:
            run.save(1, state_of(rows, replicated))
            run.wait()
            new_rows, new_replicated = np.zeros_like(rows), np.zeros_like(replicated)
            run.restore(state_of(new_rows, new_replicated), share_reads=True)
            assert np.array_equal(new_rows, rows)
            assert np.array_equal(new_replicated, replicated)
            return sockets() - before

    # The job's own group connects nothing, as one on NCCL opens no gloo sockets.
    counts = on_ranks(RANKS, job, backend="fake", timeout=280, group_timeout=280)
    assert 0 < min(counts) <= max(counts) <= 24, counts
