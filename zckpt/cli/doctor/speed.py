"""How fast a save and a load are. The state grows only while saves are quick, so slow storage takes no longer."""

import math
import time
from collections.abc import Callable

import zckpt
from zckpt.cli.doctor.exam import Device, Exam
from zckpt.cli.doctor.report import Finding
from zckpt.cli.doctor.tensors import known_bits, require_bits, shard
from zckpt.cli.text import size

_ROW_BYTES = known_bits(range(1), 0).nbytes
# The most that a rank has of one tensor. It is less than a multipart upload, which a signal could leave unfinished.
_SHARD_ROWS = 1000
# The first save is this large on all ranks together, since nothing is known yet of the storage's speed.
_FIRST_ROWS = 4 * _SHARD_ROWS
_GROWTH = 4
# A save that takes this long, or this share of a step's limit, is the last.
_ENOUGH_SECONDS, _ENOUGH_SHARE = 2.0, 0.1
# Rank 0 alone deletes the files.
_MOST_FILES = 4096
# Training may be saving to the same disk.
_SHARE_OF_FREE_SPACE = 0.25


def speed(exam: Exam) -> Finding:
    """Time saves and a verified load, on the accelerator if there is one, and check what that load gives."""
    assert exam.device is not None
    trial = _Trial(exam, exam.device)
    most = _most_rows(exam)
    rows = min(most, _SHARD_ROWS, math.ceil(_FIRST_ROWS / exam.size))
    while True:
        save_seconds = trial.save(rows)
        if save_seconds >= min(_ENOUGH_SECONDS, _ENOUGH_SHARE * exam.request.seconds) or rows == most:
            break
        trial.remove()
        rows = min(most, rows * _GROWTH)
    load_seconds = trial.load()
    trial.async_save()  # the first also allocates the memory for its copy
    pause_seconds = trial.async_save()
    nbytes = trial.nbytes()
    exam.status.report.speed = {
        "device": exam.device.name.partition(":")[0],
        "bytes": nbytes,
        "save_seconds": save_seconds,
        "load_seconds": load_seconds,
        "pause_seconds": pause_seconds,
    }
    return Finding(
        "ok",
        f"{size(nbytes)} are saved at {size(int(nbytes / save_seconds))}/s and loaded at "
        f"{size(int(nbytes / load_seconds))}/s. async_save pauses for {1000 * pause_seconds:,.0f} ms.",
    )


def _most_rows(exam: Exam) -> int:
    """For each rank, in all tensors together."""
    limits = [exam.request.most_bytes // _ROW_BYTES, math.ceil(_MOST_FILES / exam.size) * _SHARD_ROWS]
    free = exam.lead(exam.path.free_bytes, int | None)
    if free is not None:
        limits.append(int(free * _SHARE_OF_FREE_SPACE) // (exam.size * _ROW_BYTES))
    return max(1, min(limits))


class _Trial:
    """One state, of which at most one checkpoint exists at a time. Times are those of the slowest rank."""

    def __init__(self, exam: Exam, device: Device) -> None:
        self._exam, self._device = exam, device
        self._tensors: list[object] = []
        #: What a rank has of each tensor.
        self._rows = 0
        self._saves = 0

    def nbytes(self) -> int:
        """Of all ranks."""
        return len(self._tensors) * self._exam.size * self._rows * _ROW_BYTES

    def _rows_of(self, rank: int) -> range:
        return range(rank * self._rows, (rank + 1) * self._rows)

    def _state(self, rank: int) -> dict[int, zckpt.Shard]:
        """The tensors, standing for the rows of this rank."""
        rows, all_rows = self._rows_of(rank), self._exam.size * self._rows
        return {seed: shard(tensor, rows, all_rows) for seed, tensor in enumerate(self._tensors)}

    def _url(self) -> str:
        return self._exam.place(f"speed-{self._saves}").url

    def _timed(self, work: Callable[[], object]) -> float:
        def measure() -> float:
            started = time.perf_counter()
            work()
            return time.perf_counter() - started

        return self._exam.gather(measure, max, float)

    def remove(self) -> None:
        self._exam.lead(self._exam.place(f"speed-{self._saves}").remove)
        self._saves += 1

    def save(self, rows: int) -> float:
        """Up to this many rows on each rank: one tensor grows first, and then their number."""
        exam = self._exam
        if self._rows < _SHARD_ROWS:
            self._tensors, self._rows = [], min(rows, _SHARD_ROWS)

        def grow() -> None:
            for seed in range(len(self._tensors), rows // self._rows):
                self._tensors.append(self._device.put(known_bits(self._rows_of(exam.rank), seed)))

        exam.each(grow)
        return self._timed(lambda: zckpt.save(self._url(), self._state(exam.rank), timeout=exam.timeout))

    def load(self) -> float:
        """Each rank takes the rows of a distant one, which its machine has not cached if there are several."""
        exam = self._exam
        other = (exam.rank + exam.size // 2) % exam.size

        def clear() -> None:
            for tensor in self._tensors:
                self._device.clear(tensor)

        def compare() -> None:
            for seed, tensor in enumerate(self._tensors):
                require_bits(self._device, tensor, known_bits(self._rows_of(other), seed), "a tensor from save")

        exam.each(clear)
        seconds = self._timed(lambda: zckpt.load(self._url(), self._state(other), timeout=exam.timeout))
        exam.each(compare)
        return seconds

    def async_save(self) -> float:
        """Returns the pause."""
        exam = self._exam
        self.remove()

        def pause() -> float:
            return zckpt.async_save(self._url(), self._state(exam.rank), timeout=exam.timeout).result().pause

        return exam.gather(pause, max, float)
