"""Copies come after the caller's queued work, and are done when a call returns. See `stand_in.py`."""

import pytest
import torch

import zckpt
from tests.torch.exact import frozen
from tests.torch.tensors.test_tensors import VIEWS, noise
from zckpt.engine.state.buffers import WINDOW, array_in, scratch
from zckpt.engine.state.transfers import WriteBehind
from zckpt.storage.local.sink import LocalSink
from zckpt.torch.tensors.describe import Describer
from zckpt.torch.tensors.devices.buffer import DeviceBuffer

on_each_kind = pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
with_each_save = pytest.mark.parametrize("save", [zckpt.save, zckpt.async_save], ids=["sync", "async"])


def counted(start=0):
    """More than three windows of different numbers."""
    return torch.arange(start, start + 3300 * 1000, dtype=torch.int32).view(3300, 1000)


def finish(result):
    return result.result() if hasattr(result, "result") else result


def saved(path):
    zckpt.load(path, state := {})
    return state


@on_each_kind
@with_each_save
def test_a_save_holds_the_work_queued_before_it_and_none_after(tmp_path, gpu, save, monkeypatch):
    monkeypatch.setenv("ZCKPT_THREADS", "4")
    state = {name: gpu.put(torch.zeros(1000)) for name in "abcdefgh"}
    for number, tensor in enumerate(state.values(), 1):
        gpu.launch(lambda tensor=tensor, number=number: tensor.fill_(number))
    result = save(tmp_path / "c", state)
    assert gpu.is_idle
    for tensor in state.values():
        tensor.fill_(-1)  # at once, as another stream might
    finish(result)
    assert [tensor.unique().tolist() for tensor in saved(tmp_path / "c").values()] == [[n] for n in range(1, 9)]


@on_each_kind
def test_a_load_follows_the_work_queued_before_it_and_is_done_on_return(tmp_path, gpu, monkeypatch):
    monkeypatch.setenv("ZCKPT_THREADS", "4")
    expected = {f"{number}": counted(number)[:, :300] for number in range(4)}
    zckpt.save(tmp_path / "c", expected)
    state = {name: gpu.put(torch.ones(300, 3300, dtype=torch.int32).T) for name in expected}
    seen = []
    for tensor in state.values():
        gpu.launch(lambda tensor=tensor: seen.append(tensor.unique().tolist()))
        gpu.launch(tensor.zero_)
    zckpt.load(tmp_path / "c", state)
    assert gpu.is_idle
    assert seen == [[1]] * 4
    assert frozen(state) == frozen(expected)


@pytest.mark.parametrize("options", [{}, {"packed": True}, {"compression": "lz4"}], ids=["plain", "packed", "lz4"])
@pytest.mark.parametrize("layout", [lambda one: one, lambda one: one.T.contiguous().T], ids=["rows", "columns"])
def test_a_tensor_of_several_windows_goes_both_ways(tmp_path, gpu, options, layout):
    zckpt.save(tmp_path / "c", {"w": gpu.put(layout(counted())), "b": gpu.put(torch.ones(3))}, **options)
    assert torch.equal(saved(tmp_path / "c")["w"], counted())
    state = {"w": gpu.put(layout(counted(7))), "b": gpu.put(torch.zeros(3))}
    zckpt.load(tmp_path / "c", state)
    assert torch.equal(state["w"], counted())
    assert state["b"].tolist() == [1, 1, 1]
    assert sum(gpu.runtime.ranges.values()) <= 3 * WINDOW


@on_each_kind
@with_each_save
def test_any_view_goes_both_ways_bit_for_bit(tmp_path, gpu, save):
    def views(seed, put):
        dtypes = (torch.bool, torch.bfloat16, torch.float32, torch.complex128)
        made = {f"{dtype}{name}": view(put(noise(dtype, seed))) for dtype in dtypes for name, view in VIEWS.items()}
        torch.manual_seed(seed)
        signed = [put(torch.randn(5, 6, dtype=torch.complex64)).conj() for _ in range(2)]
        return made | {"conj": signed[0], "neg": signed[1].imag}

    expected = frozen(views(0, lambda tensor: tensor))
    finish(save(tmp_path / "c", views(0, gpu.put)))
    assert frozen(saved(tmp_path / "c")) == expected
    zckpt.load(tmp_path / "c", state := views(1, gpu.put))
    assert frozen(state) == expected


def test_pieces_that_share_a_chunk_are_gathered_and_scattered(tmp_path, gpu):
    def columns(whole):
        pieces = [gpu.put(whole[:, start:stop].clone()) for start, stop in ((0, 333), (333, 1000))]
        return zckpt.Shard(pieces, shape=whole.shape, offset=[(0, 0), (0, 333)])

    zckpt.save(tmp_path / "c", {"w": columns(counted())})
    assert torch.equal(saved(tmp_path / "c")["w"], counted())
    zckpt.save(tmp_path / "whole", {"w": counted()})
    zckpt.load(tmp_path / "whole", state := {"w": columns(counted(7))})
    assert torch.equal(torch.cat(state["w"].local, dim=1), counted())


def test_loads_that_cast_or_come_from_another_format_wait_for_their_copies(tmp_path, gpu):
    zckpt.save(tmp_path / "c", {"w": counted()})
    torch.save({"w": counted()}, tmp_path / "c.pt")
    wide, plain = gpu.put(counted(7).long()), gpu.put(counted(7))
    zckpt.load(tmp_path / "c", {"w": wide}, cast=True)
    zckpt.load(tmp_path / "c.pt", {"w": plain})
    assert torch.equal(wide, counted().long())
    assert torch.equal(plain, counted())


def test_a_comparison_with_a_base_sees_queued_changes_and_may_stop_early(tmp_path, gpu):
    state = {name: gpu.put(counted()) for name in ("same", "first", "last")}
    zckpt.save(tmp_path / "base", state)
    gpu.launch(lambda: state["first"][0].fill_(-1))
    gpu.launch(lambda: state["last"][-1].fill_(-1))
    zckpt.save(tmp_path / "c", state, base=tmp_path / "base")
    assert gpu.is_idle
    assert frozen(saved(tmp_path / "c")) == frozen(state)


def test_a_blocking_read_into_pinned_memory_is_complete(gpu):
    ((box, buffer),) = Describer().describe(gpu.put(torch.arange(5, dtype=torch.uint8)), "w").pieces
    with scratch() as memory:
        buffer.read(box, out := array_in(memory, box, "uint8"))
        assert out.tolist() == [0, 1, 2, 3, 4]
    assert gpu.crossed == {True: 5, False: 0}


def test_a_snapshot_queues_all_its_copies_and_waits_once(tmp_path, gpu):
    state = {f"{number}": gpu.put(torch.full((50, 20), number).T) for number in range(30)}
    zckpt.async_save(tmp_path / "c", state).result()
    assert gpu.current_stream().waits == 1
    assert gpu.crossed == {True: 30 * 8000, False: 0}
    assert frozen(saved(tmp_path / "c")) == frozen(state)


def test_a_snapshot_queues_its_largest_copies_first(tmp_path, gpu, monkeypatch):
    sizes, start_read = [], DeviceBuffer.start_read

    def spying(self, box, out):
        sizes.append(out.size)
        start_read(self, box, out)

    monkeypatch.setattr(DeviceBuffer, "start_read", spying)
    state = {f"{size}": gpu.put(torch.arange(size)) for size in (2, 900, 1, 30)}
    zckpt.async_save(tmp_path / "c", state).result()
    assert sizes == [900, 30, 2, 1]
    assert list(frozen(saved(tmp_path / "c"))[1].items()) == list(frozen(state)[1].items())


def spy_on_writes(monkeypatch, on_piece):
    """Call `on_piece` for each piece of a chunk's file, just before it is written."""
    write = LocalSink.write

    def watched(pieces):
        for piece in pieces:
            on_piece()
            yield piece

    def spying(self, key, pieces):
        write(self, key, watched(pieces) if key.startswith("arrays/w/c") else pieces)

    monkeypatch.setattr(LocalSink, "write", spying)


def test_a_save_has_the_next_window_on_its_way_while_it_writes_one(tmp_path, gpu, monkeypatch):
    was_idle = []
    spy_on_writes(monkeypatch, lambda: was_idle.append(gpu.is_idle))
    zckpt.save(tmp_path / "c", {"w": gpu.put(counted())})
    assert was_idle == [False, False, False, True]
    assert gpu.crossed == {True: counted().nbytes, False: 0}


def test_a_load_reads_the_next_window_while_one_is_on_its_way(tmp_path, gpu):
    zckpt.save(tmp_path / "c", {"w": counted()})
    zckpt.load(tmp_path / "c", {"w": gpu.put(counted(7))})
    assert len(gpu.runtime.ranges) == 2  # with one window, each read would have had to wait
    assert gpu.crossed == {True: counted().nbytes, False: 0}


@pytest.mark.parametrize("ends_with_write", [True, False])
def test_no_window_is_filled_or_given_back_while_a_copy_reads_it(gpu, ends_with_write):
    targets = [gpu.put(torch.zeros(3, dtype=torch.uint8)) for _ in range(5)]
    with WriteBehind() as behind:
        for number, target in enumerate(targets, 1):
            ((box, buffer),) = Describer().describe(target, "w").pieces
            values = array_in(behind.window(), box, "uint8")
            values.fill(number)
            behind.write(buffer, box, values)
            assert not gpu.is_idle
        if not ends_with_write:  # as when a read fails
            behind.window()
    assert [target.tolist() for target in targets] == [[number] * 3 for number in range(1, 6)]


def test_a_save_that_fails_leaves_no_copy_to_land_in_the_next_one(tmp_path, gpu, monkeypatch):
    def fail():
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        spy_on_writes(patch, fail)
        with pytest.raises(zckpt.CheckpointError, match="the disk is gone") as kept:  # which keeps its frames alive
            zckpt.save(tmp_path / "failed", {"w": gpu.put(counted(7))})
    spy_on_writes(monkeypatch, gpu.synchronize)
    zckpt.save(tmp_path / "c", {"w": counted()})
    assert torch.equal(saved(tmp_path / "c")["w"], counted())
    del kept


@on_each_kind
def test_pinned_tensors_on_the_host_wait_for_queued_copies_too(tmp_path, gpu):
    offloaded, seen = torch.zeros(4), []
    gpu.pinned_tensors.append(offloaded)
    gpu.launch(lambda: offloaded.fill_(1))
    zckpt.save(tmp_path / "c", {"w": offloaded})
    assert saved(tmp_path / "c")["w"].tolist() == [1] * 4
    offloaded.fill_(2)
    gpu.launch(lambda: seen.append(offloaded.tolist()))
    zckpt.load(tmp_path / "c", {"w": offloaded})
    gpu.synchronize()
    assert seen == [[2] * 4]


def test_the_caller_keeps_its_stream(tmp_path, gpu):
    stream = gpu.current_stream()
    zckpt.save(tmp_path / "c", state := {"w": gpu.put(torch.ones(3))})
    zckpt.load(tmp_path / "c", state)
    assert gpu.current_stream() is stream
