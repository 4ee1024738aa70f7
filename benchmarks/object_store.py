"""Saves and loads against a MinIO server on this machine, which shares the cores with the ranks."""

import contextlib
import functools
from typing import Any

import torch.distributed.checkpoint as dcp

import zckpt
from benchmarks import workloads
from benchmarks.harness import Samples, Settings, in_turn, once, run, table
from benchmarks.link import Link
from benchmarks.save_load import report
from benchmarks.workloads import Shapes, State
from tests.support.minio import Endpoint, running_minio
from zckpt.storage import locate

_LINK_RATE = 50e6
_LOADERS = {"zckpt": {}, "zckpt, share_reads=False": {"share_reads": False}, "DCP": None}


def dcp_save(url: str, state: State, server: Endpoint) -> None:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    dcp.save(state.tensors, storage_writer=FsspecWriter(url, sync_files=False, **_s3fs_options(server)))


def dcp_load(url: str, state: State, server: Endpoint, **s3fs_options: Any) -> None:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    # With s3fs's default cache, each rank may download a file twice.
    reader = FsspecReader(url, **_s3fs_options(server), default_cache_type="bytes", **s3fs_options)
    dcp.load(state.tensors, storage_reader=reader)


def _s3fs_options(server: Endpoint) -> dict[str, Any]:
    options = server.options
    return {
        "endpoint_url": options["endpoint"],
        "key": options["access_key_id"],
        "secret": options["secret_access_key"],
        "client_kwargs": {"region_name": options["region"]},
        "use_listings_cache": False,
    }


def _contest(rank: int, settings: Settings, server: Endpoint, url: str) -> str:
    state, samples = State(workloads.gpt2()), Samples()
    tensors, ours = state.tensors, {"storage_options": server.options}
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
            "DCP/save": lambda: dcp_save(url, state, server),
            "DCP/warm": lambda: dcp_load(url, state, server),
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
            once(lambda: locate(url, server.options).remove())
    return report(samples, ("save", "warm"))


def minio(settings: Settings) -> str:
    """The GPT-2 state on 2 ranks, to MinIO on loopback. DCP goes through s3fs."""
    with running_minio() as server:
        return run(2, _contest, settings, server, server.new_url())


def _layers(count: int) -> Shapes:
    """The weights of GPT-2's first layers, 28 MB each."""
    prefixes = tuple(f"model.h.{number}." for number in range(count))
    return {name: shape for name, shape in workloads.gpt2().items() if name.startswith(prefixes)}


def _load_through_links(
    rank: int, rounds: int, shapes: Shapes, axis: int | None, server: Endpoint, url: str, links: dict[str, Endpoint]
) -> Samples:
    """Replicas are saved as replicas, and columns as rows. Only the loads go through the links."""
    saved = State(shapes, None if axis is None else 0)
    zckpt.save(f"{url}/zckpt", saved.tensors, storage_options=server.options)
    dcp_save(f"{url}/dcp", saved, server)
    state, samples = State(shapes, axis), Samples()
    for round_ in range(rounds):
        for name in in_turn(list(links), round_):
            if name == "DCP":
                load = functools.partial(dcp_load, f"{url}/dcp", state, links[name])
            else:
                options = _LOADERS[name] | {"storage_options": links[name].options}
                load = functools.partial(zckpt.load, f"{url}/zckpt", state.tensors, **options)
            state.clear()
            samples.measure(name, load)
            state.check()
    return samples


def _shared_link_table(
    settings: Settings, size: int, shapes: Shapes, axis: int | None, loaders: list[str], rate: float | None = None
) -> str:
    """Each loader has a link of its own, which all of its ranks share."""
    with running_minio() as server, contextlib.ExitStack() as stack:
        links = {name: stack.enter_context(Link(server.port, rate)) for name in loaders}
        ends = {name: Endpoint(link.port) for name, link in links.items()}
        samples = run(size, _load_through_links, settings.rounds, shapes, axis, server, server.new_url(), ends)
    rows = []
    for name, link in links.items():
        fetched = link.down.nbytes / settings.rounds / workloads.nbytes(shapes)
        rows.append([name, samples.spread(name), samples.ratio(name, "DCP"), f"{fetched:.2f}", samples.peak(name)])
    return table(["", "Load, s", "x DCP", "Fetched, x checkpoint", "Extra MiB"], rows)


def fetched(settings: Settings) -> str:
    """What 4 ranks fetch from MinIO in all, HTTP headers included, for 57 MB: as replicas, then rows to columns."""
    return "\n\n".join(_shared_link_table(settings, 4, _layers(2), axis, list(_LOADERS)) for axis in (None, 1))


def throttled(settings: Settings) -> str:
    """8 replicas load 57 MB from MinIO behind one link of 50 MB/s."""
    return _shared_link_table(settings, 8, _layers(2), None, ["zckpt", "DCP"], _LINK_RATE)
