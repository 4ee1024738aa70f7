"""Device tensors with the engine's other parts: several ranks, a base, the compiled reader, and failures."""

import pytest
import torch

import zckpt
from tests.support.ranks import on_ranks
from tests.torch.tensors.devices import sharded
from tests.torch.tensors.devices.stand_in import StandIn
from tests.torch.tensors.devices.test_queues import counted, saved
from zckpt.engine.state.buffers import WINDOW
from zckpt.torch.tensors.devices.buffer import DeviceBuffer


def test_slivers_bases_shared_reads_and_casts_follow_queued_work(tmp_path):
    def run(rank):
        with pytest.MonkeyPatch.context() as patch, StandIn("cuda").installed(patch) as gpu:
            gpu.use_new_stream()

            def put_later(tensor):
                return gpu.put(torch.zeros_like(tensor)).copy_(gpu.put(tensor))

            for name, options in {"plain": {}, "lz4": {"compression": "lz4", "packed": True}}.items():
                sharded.save_twice_and_reshard(tmp_path / name, rank, put_later, options)
            assert gpu.is_idle

    on_ranks(2, run)


@pytest.mark.parametrize("verify", ["full", "fast"])
def test_one_pack_fills_tensors_on_the_host_and_on_the_device(tmp_path, gpu, verify):
    expected = {f"{number}": counted(number)[:400] for number in range(4)}
    zckpt.save(tmp_path / "c", expected, packed=True)
    state = {name: torch.ones_like(tensor) for name, tensor in expected.items()}
    for name in "13":
        gpu.launch(gpu.put(state[name]).zero_)
    zckpt.load(tmp_path / "c", state, verify=verify)
    assert gpu.is_idle
    assert all(torch.equal(state[name], expected[name]) for name in expected)


@pytest.mark.parametrize(("verify", "windows"), [("full", 0), ("fast", 2)])
def test_no_byte_of_a_damaged_window_reaches_the_device(tmp_path, gpu, verify, windows):
    zckpt.save(tmp_path / "c", {"w": counted()})
    with open(tmp_path / "c/arrays/w/c.0.0", "r+b") as file:
        file.seek(2 * WINDOW)
        file.write(b"damage")
    target = gpu.put(counted(7))
    with pytest.raises(zckpt.CheckpointError, match="is damaged"):
        zckpt.load(tmp_path / "c", {"w": target}, verify=verify)
    assert gpu.is_idle
    filled = windows * WINDOW // 4
    assert torch.equal(target.view(-1), torch.cat([counted().view(-1)[:filled], counted(7).view(-1)[filled:]]))


CALLS = {
    "save": lambda folder, state: zckpt.save(folder / "new", state),
    "async_save": lambda folder, state: zckpt.async_save(folder / "new", state),
    "save with a base": lambda folder, state: zckpt.save(folder / "new", state, base=folder / "old"),
    "load": lambda folder, state: zckpt.load(folder / "old", state),
}


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("call", CALLS)
def test_an_error_between_two_copies_leaves_none_queued(tmp_path, gpu, monkeypatch, call, error):
    zckpt.save(tmp_path / "old", {"w": counted()})
    state = {"w": gpu.put(counted().T.contiguous().T)}
    flat_tensor, chances = DeviceBuffer._flat_tensor, [False, False, False, True]

    def failing(self, host):
        if chances and chances.pop(0):
            raise error("in mid-copy")
        return flat_tensor(self, host)

    monkeypatch.setattr(DeviceBuffer, "_flat_tensor", failing)
    with pytest.raises((error, zckpt.CheckpointError), match="in mid-copy") as kept:  # which keeps its frames alive
        CALLS[call](tmp_path, state)
    assert gpu.is_idle
    assert not (tmp_path / "new").exists()
    zckpt.async_save(tmp_path / "next", state).result()
    assert torch.equal(saved(tmp_path / "next")["w"], counted())
    del kept
