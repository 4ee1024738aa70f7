"""Shared reads on real ranks: the bytes that leave MinIO, a real optimizer, memory, and ranks that drop out."""

import re
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import zckpt
from tests.support.places import ENCODINGS
from tests.support.ranks import Died, on_ranks, outcomes
from tests.torch.ranks.test_rank_faults import die
from zckpt.engine.load.sharing import reading
from zckpt.engine.load.sharing.parcels import Parcel
from zckpt.engine.ranks import exchange
from zckpt.plan.sharing import turns

SHAPES = {"wide": (256, 4096), "tall": (2048, 256), **{f"small.{number}": (64, 64) for number in range(8)}}


def tensors(placement):
    mesh, generator = init_device_mesh("cpu", (dist.get_world_size(),)), torch.Generator().manual_seed(0)
    return {
        name: distribute_tensor(torch.randn(shape, generator=generator), mesh, [placement], src_data_rank=None)
        for name, shape in SHAPES.items()
    }


def test_four_ranks_fetch_the_checkpoint_once_in_all_from_an_object_store(s3, proxy):
    run = s3.new_url()
    cases = [(encoding, placement, {}) for encoding in ENCODINGS for placement in (Replicate(), Shard(1))]
    cases += [("plain", Shard(1), {"verify": "fast"}), ("plain", Replicate(), {"share_reads": False})]

    def job(rank):
        turns.TURN_BYTES = 1 << 20
        right = {placement: tensors(placement) for placement in (Shard(0), Shard(1), Replicate())}
        for encoding in ENCODINGS:
            zckpt.save(f"{run}/{encoding}", right[Shard(0)], **ENCODINGS[encoding], storage_options=s3.options)
        for number, (encoding, placement, options) in enumerate(cases):
            # The proxy tells the loads apart by a header.
            marked = proxy_options | {"client_options": {"user_agent": f"case {number}"}}
            state = {name: torch.zeros_like(tensor) for name, tensor in right[placement].items()}
            zckpt.load(f"{run}/{encoding}", state, **options, storage_options=marked)
            for name, expected in right[placement].items():
                assert torch.equal(state[name].to_local(), expected.to_local())

    proxy_options = proxy.options
    on_ranks(4, job)
    stored = {
        encoding: sum(len(s3.get(f"{run}/{encoding}/{name}")) for name in s3.names(f"{run}/{encoding}"))
        for encoding in ENCODINGS
    }
    for number, (encoding, _, options) in enumerate(cases):
        fetched = sum(one.received for one in proxy.requests if one.headers["user-agent"] == f"case {number}")
        times = 4 if options.get("share_reads") is False else 1
        assert 0.95 * times <= fetched / stored[encoding] <= 1.1 * times, cases[number]


def trained(steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(700, 500)
    optim = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.ones(700)).square().sum().backward()
        optim.step()
    return {"model": model, "optim": optim}


def test_replicas_resume_a_new_optimizer_and_go_on_after_damage(tmp_path):
    def job(rank):
        turns.TURN_BYTES = 256 << 10
        with zckpt.CheckpointManager(tmp_path, None) as run:
            for step in (1, 2):
                run.save(step, trained(step))
        if rank == 0:
            file = max((tmp_path / "step_00000002").rglob("*exp_avg_sq*/c*"), key=lambda one: one.stat().st_size)
            file.write_bytes(file.read_bytes()[:-1] + b"!")
        dist.barrier()
        state = trained(0)
        with pytest.warns(RuntimeWarning, match="is damaged"):
            assert run.restore(state, share_reads=True) == 1
        for name, expected in trained(1).items():
            found, expected = state[name].state_dict(), expected.state_dict()
            torch.testing.assert_close(found.get("state", found), expected.get("state", expected), rtol=0, atol=0)

    on_ranks(3, job)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("culprit", "fault", "is_new"),
    [(2, die, True), (0, die, False), (1, interrupt, False)],
    ids=["dies before the state is touched", "dies in the copy", "is interrupted"],
)
def test_a_rank_that_drops_out_in_the_middle_is_named_on_all_without_a_wait(tmp_path, culprit, fault, is_new):
    values = np.arange(4 << 20, dtype="int32")
    zckpt.save(tmp_path / "c", {"w": values})

    def job(rank):
        turns.TURN_BYTES = exchange._WINDOW_BYTES = reading._UNPACK_BYTES = 256 << 10
        if rank == culprit:
            Parcel.unpack = fault
        state = {"w": None if is_new else np.zeros_like(values)}
        with pytest.raises(KeyboardInterrupt if rank == culprit else zckpt.CheckpointError) as caught:
            zckpt.load(tmp_path / "c", state, reshard=True, share_reads=True, timeout=3600)
        assert not is_new or state["w"] is None
        return caught.type, str(caught.value)

    found = outcomes(4, job)
    assert found.pop(culprit) == (Died(-signal.SIGKILL) if fault is die else (KeyboardInterrupt, ""))
    for kind, message in found:
        assert kind is (zckpt.CheckpointError if is_new else zckpt.PartialLoadError)
        assert re.search(rf"(Gave up on|interrupted on) rank {culprit}\b", message)
