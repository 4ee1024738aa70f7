"""Saves and loads against a MinIO server on this machine, which shares the cores with the ranks."""

from typing import Any

import torch.distributed.checkpoint as dcp

import zckpt
from benchmarks import workloads
from benchmarks.harness import Samples, Settings, in_turn, once, run
from benchmarks.save_load import report
from benchmarks.workloads import State
from zckpt.storage import locate


def _contest(rank: int, settings: Settings, url: str, options: dict[str, Any], environment: dict[str, str]) -> str:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    state, samples = State(workloads.gpt2()), Samples()
    tensors, ours = state.tensors, {"storage_options": options}
    s3fs = {
        "endpoint_url": options["endpoint"],
        "key": environment["AWS_ACCESS_KEY_ID"],
        "secret": environment["AWS_SECRET_ACCESS_KEY"],
        "client_kwargs": {"region_name": options["region"]},
        "use_listings_cache": False,
    }
    teams = [
        {
            "zckpt/save": lambda: zckpt.save(url, tensors, **ours),
            "zckpt/warm": lambda: zckpt.load(url, tensors, **ours),
            "zckpt, fast/warm": lambda: zckpt.load(url, tensors, verify="fast", **ours),
        },
        {
            "zckpt, packed/save": lambda: zckpt.save(url, tensors, packed=True, **ours),
            "zckpt, packed/warm": lambda: zckpt.load(url, tensors, **ours),
        },
        {
            "DCP/save": lambda: dcp.save(tensors, storage_writer=FsspecWriter(url, sync_files=False, **s3fs)),
            "DCP/warm": lambda: dcp.load(tensors, storage_reader=FsspecReader(url, **s3fs)),
        },
    ]
    for round_ in range(settings.rounds):
        for team in in_turn(teams, round_):
            for name, work in team.items():
                if round_ == 0 and name.endswith("/warm"):
                    state.clear()
                samples.measure(name, work)
                if round_ == 0:
                    state.check()
            once(lambda: locate(url, options).remove())
    return report(samples, ("save", "warm"))


def minio(settings: Settings) -> str:
    """The GPT-2 state on 2 ranks, to MinIO on loopback. DCP goes through s3fs."""
    from tests.support.minio import running_minio

    with running_minio() as server:
        return run(2, _contest, settings, server.new_url(), server.options, server.environment)
