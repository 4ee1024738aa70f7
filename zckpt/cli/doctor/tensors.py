"""The checks that tensors survive a save and a load, in the host's memory and on each accelerator.

Every element's bits follow from its place in the tensor. So a rank knows what it must find without having seen what
another rank saved, and without asking zckpt.
"""

import functools
import sys
from typing import Any

import numpy as np

import zckpt
from zckpt.cli.doctor.exam import Device, Exam
from zckpt.cli.doctor.report import Finding
from zckpt.cli.text import count
from zckpt.errors import CheckpointError
from zckpt.format.dtypes import Array

_ROWS_PER_RANK = 96
_COLUMNS = 1000
# For float32 and the 16-bit floats, the integer of that width, and the bits that may be set. Without the top bit of
# its exponent no float is NaN, whose bits a device need not keep.
_WIDTHS = {4: (np.int32, 0xBFFF_FFFF), 2: (np.int16, 0xBFFF)}


class NumpyDevice:
    """The `Device` that needs no torch."""

    name = "numpy"

    def put(self, bits: Array) -> Array:
        return bits.view(f"f{bits.itemsize}").copy()

    def get(self, tensor: Array) -> Array:
        return tensor.view(f"i{tensor.itemsize}")

    def clear(self, tensor: Array) -> None:
        tensor.fill(0)


def known_bits(rows: range, seed: int, itemsize: int = 4) -> Array:
    """These rows of the tensor that `seed` stands for."""
    integer, mask = _WIDTHS[itemsize]
    mixed = np.arange(rows.start * _COLUMNS, rows.stop * _COLUMNS, dtype=np.uint64)
    mixed += np.uint64(seed << 40)
    mixed *= np.uint64(0x9E37_79B9_7F4A_7C15)  # odd, so that each bit of the place reaches the upper half
    mixed >>= np.uint64(32)
    mixed &= np.uint64(mask)
    return mixed.astype(integer).reshape(len(rows), _COLUMNS)


def shard(local: Any, rows: range, all_rows: int) -> zckpt.Shard:
    """`local` as these rows of a tensor."""
    return zckpt.Shard(local, shape=(all_rows, _COLUMNS), offset=(rows.start, 0))


def require_bits(device: Device, tensor: Any, expected: Array, what: str) -> None:
    """Raise CheckpointError unless a tensor has exactly these bits."""
    wrong = np.count_nonzero(device.get(tensor) != expected)
    if wrong:
        raise CheckpointError(f"On {device.name}, {wrong:,} of {expected.size:,} values are wrong in {what}.")


def tensors(exam: Exam) -> Finding:
    """Numpy's arrays, and torch's tensors on the CPU."""
    found: list[Device] = [NumpyDevice()]
    if exam.gather(lambda: sys.modules.get("torch") is not None, all, bool):
        from zckpt.torch.checkup.devices import host

        found.append(host())
    for device in found:
        _round_trips(exam, device, device.name)
    kinds = "Arrays and CPU tensors" if len(found) > 1 else "Arrays"
    return Finding("ok", f"{kinds} come back bit for bit from save and from async_save.")


def devices(exam: Exam) -> Finding:
    """Every accelerator of every machine. A rank that has several takes them in turn."""
    if sys.modules.get("torch") is None:
        return Finding("not_run", "Accelerators need torch.")
    from zckpt.torch.checkup.devices import accelerators, host

    neighbours = [rank for rank, machine in enumerate(exam.machines) if machine == exam.machines[exam.rank]]
    own: list[Device] = []

    def find() -> list[list[str]]:
        own.extend(accelerators(neighbours.index(exam.rank), len(neighbours)))
        return [[device.name for device in own]]

    names = exam.gather(find, lambda found: [one for (one,) in found], list[list[str]])
    if not any(names):
        return Finding("not_run", "torch finds no accelerator.")
    turns = own or [host()]
    for turn in reversed(range(max(map(len, names)))):
        _round_trips(exam, turns[turn % len(turns)], f"device-{turn}")
    checked = {(machine, name) for machine, some in zip(exam.machines, names, strict=True) for name in some}
    kinds = ", ".join(sorted({name.partition(":")[0] for _, name in checked}))
    found = f"Tensors come back bit for bit on {count(len(checked), f'{kinds} device')}."
    without = names.count([])
    if without:
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES on their machines."
        return Finding("warning", f"{found} But torch finds no accelerator on {count(without, 'rank')}.", remedy)
    return Finding("ok", found)


def _round_trips(exam: Exam, device: Device, label: str) -> None:
    for seed, verb in enumerate(("save", "async_save")):
        place = exam.place(f"{label}-{verb}")
        trip = _RoundTrip(exam, device, verb, place.url, seed)
        for step in (trip.prepare, trip.save, trip.load):
            exam.each(step)
        exam.lead(place.remove)  # with many ranks, all the files at once would be too much for the step `cleanup`
    exam.device = device


class _RoundTrip:
    """A save, and a load in which each rank takes other rows than it saved.

    The ranks' shares are uneven, so that they also send one another parts of chunks.
    """

    def __init__(self, exam: Exam, device: Device, verb: str, url: str, seed: int) -> None:
        self._exam, self._device, self._verb, self._url = exam, device, verb, url
        self._bits = functools.partial(known_bits, seed=seed)
        self._saved_rows = self._share(exam.rank, unevenness=7)
        self._loaded_rows = self._share((exam.rank + exam.size // 2) % exam.size, unevenness=11)
        self._target: dict[str, Any] = {}

    def _share(self, rank: int, unevenness: int) -> range:
        def start(one: int) -> int:
            return one * _ROWS_PER_RANK + (one * one % unevenness if one < self._exam.size else 0)

        return range(start(rank), start(rank + 1))

    def _expected(self, rows: range) -> dict[str, Array]:
        return {
            "wide": self._bits(rows),
            "narrow": self._bits(rows, itemsize=2),
            "replicated": self._bits(range(8)),
        }

    def _state(self, tensors: dict[str, Any], rows: range) -> dict[str, Any]:
        all_rows = self._exam.size * _ROWS_PER_RANK
        return tensors | {name: shard(tensors[name], rows, all_rows) for name in ("wide", "narrow")}

    def prepare(self) -> None:
        """A step of its own: a device that fails here would leave the other ranks waiting in the save."""
        # The targets are transposed in memory, and differ from what is expected in every bit.
        for name, bits in self._expected(self._loaded_rows).items():
            self._target[name] = self._device.put(np.ascontiguousarray(~bits.T)).T

    def save(self) -> None:
        source = {name: self._device.put(bits) for name, bits in self._expected(self._saved_rows).items()}
        state = self._state(source, self._saved_rows)
        if self._verb == "save":
            zckpt.save(self._url, state, timeout=self._exam.timeout)
            return
        future = zckpt.async_save(self._url, state, timeout=self._exam.timeout)
        for tensor in source.values():
            self._device.clear(tensor)  # as the next step of training would
        future.result()

    def load(self) -> None:
        zckpt.load(self._url, self._state(self._target, self._loaded_rows), timeout=self._exam.timeout)
        for name, bits in self._expected(self._loaded_rows).items():
            require_bits(self._device, self._target[name], bits, f"a tensor from {self._verb}")
