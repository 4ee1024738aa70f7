"""Ranks load a checkpoint from a web server, and from a zip on it."""

import shutil

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import zckpt
from tests.support.ranks import on_ranks
from tests.support.web import WebServer


def weights():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.rand(768, 1024, generator=generator) for name in ("replicated", "sharded")}


def load_each(rank, sources):
    mesh = init_device_mesh("cpu", (3,))
    expected = weights()
    for url, share_reads in sources:
        state = {
            "replicated": torch.zeros(768, 1024),
            "sharded": distribute_tensor(torch.zeros(768, 1024), mesh, [Shard(1)]),
        }
        assert zckpt.load(url, state, reshard=True, share_reads=share_reads).verified
        assert torch.equal(state["replicated"], expected["replicated"])
        assert torch.equal(state["sharded"].full_tensor(), expected["sharded"])


def test_by_default_a_job_downloads_each_byte_once(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    for name in ("shared", "apart"):
        zckpt.save(tmp_path / name, weights())
    shutil.make_archive(tmp_path / "deflated", "zip", tmp_path / "shared")
    with WebServer(tmp_path) as web:
        sources = [(f"{web.url}/shared", None), (f"{web.url}/apart", False), (f"{web.url}/deflated.zip", None)]
        on_ranks(3, load_each, sources)
    nbytes = sum(tensor.nbytes for tensor in weights().values())
    assert web.sent("/shared/arrays/") == nbytes
    assert web.sent("/apart/arrays/") == 3 * nbytes
