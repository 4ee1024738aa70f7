"""A store that throttles for a minute, and a wrong endpoint, with every setting at its default."""

import re
import socket
import time

import numpy as np
import pytest
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

import zckpt
from tests.support.minio import HOST, Endpoint
from tests.support.ranks import on_ranks

SECONDS = 60
ROW = 9 << 20


def row(rank):
    return np.random.default_rng(rank).integers(0, 256, (1, ROW), np.uint8)


def test_a_save_and_a_load_ride_out_a_minute_of_slow_down(s3, proxy):
    """Ranks 0 and 1 save together while rank 2 loads alone. Rank 0 gets through at once, and must wait for rank 1."""
    earlier, url, options = s3.new_url(), s3.new_url(), proxy.address.default_options
    zckpt.save(earlier, {"w": row(2)}, storage_options=s3.options)
    throttled = {
        "a part": ("PUT", r"/large/c\.1\.0\?.*partNumber"),
        "a put": ("PUT", r"/small/c\.1\.0"),
        "a download": ("GET", r"/w/c\."),
    }
    first_refused = {}

    def rule(request):
        for kind, (method, path) in throttled.items():
            if request.method == method and re.search(path, f"{request.path}?{request.query}"):
                return "503" if time.monotonic() < first_refused.setdefault(kind, time.monotonic()) + SECONDS else None
        return None

    def job(rank):
        pair, single = dist.new_group([0, 1]), dist.new_group([2])
        if rank == 2:
            loaded = {"w": np.zeros((1, ROW), np.uint8)}
            zckpt.load(earlier, loaded, storage_options=options, group=single)
            return np.array_equal(loaded["w"], row(2))
        state = {
            "large": zckpt.Shard(row(rank), shape=(2, ROW), offset=(rank, 0)),
            "small": zckpt.Shard(row(rank)[:, : 1 << 20], shape=(2, 1 << 20), offset=(rank, 0)),
        }
        return zckpt.save(url, state, storage_options=options, group=pair).bytes > 2 * ROW

    proxy.rule = rule
    assert on_ranks(3, job, group_timeout=default_pg_timeout.total_seconds(), timeout=280) == [True] * 3
    assert first_refused.keys() == throttled.keys()
    # It backed off: obstore alone sends 11 requests in the first seconds.
    assert sum(one.fault == "503" for one in proxy.requests) < 8 * SECONDS
    assert zckpt.verify(url, storage_options=s3.options).ok
    saved = zckpt.open(url, storage_options=s3.options)
    np.testing.assert_array_equal(saved["large"][...], np.concatenate([row(0), row(1)]))


def test_an_endpoint_that_is_wrong_is_not_waited_for(s3):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        options = Endpoint(closed.getsockname()[1]).default_options
        started = time.monotonic()
        with pytest.raises(zckpt.CheckpointError, match="Connection refused"):
            zckpt.save(s3.new_url(), {"step": 1}, storage_options=options)
    assert time.monotonic() - started < SECONDS  # a few seconds, where a throttled request gets minutes
