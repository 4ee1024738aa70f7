import contextlib
import errno
import mmap
import os

import numpy as np
import pytest

import zckpt
from tests.support.places import on_both, place  # noqa: F401
from zckpt.convert.files import windows
from zckpt.convert.files.inputs import Folder, InputFile
from zckpt.convert.files.windows import Window
from zckpt.storage.base import File


class InMemory(File):
    """Lists the ranges that it is asked for."""

    url = "memory"

    def __init__(self, data, remote):
        self.data, self.size, self.remote, self.ranges = memoryview(data), len(data), remote, []

    def read_into(self, offset, buffer):
        raise AssertionError("not a strided read")

    def borrow(self, start, stop):
        self.ranges.append((start, stop))
        return contextlib.nullcontext(self.data[start:stop])


@pytest.mark.parametrize("remote", [False, True])
def test_any_strides_are_gathered_from_ranges_of_a_bounded_size(monkeypatch, remote):
    monkeypatch.setattr(windows, "PIECE_BYTES", 64)
    monkeypatch.setattr(windows, "_GAP_BYTES", 24)
    rng = np.random.default_rng(0)
    data = rng.bytes(4000)
    for _ in range(300):
        axes = rng.integers(0, 4)
        shape, strides = rng.integers(1, 7, axes).tolist(), (2 * rng.choice([0, 1, 2, 5, 30, 90], axes)).tolist()
        file, out = InMemory(data, remote), np.zeros(shape[::-1], "u2").T
        Window(file, 6, 3990).gather(4, strides, out)
        np.testing.assert_array_equal(out, np.ndarray(shape, "u2", data, 10, strides))
        assert max(stop - start for start, stop in file.ranges) <= 64


def test_a_store_is_asked_across_narrow_gaps_but_not_across_wide_ones():
    file = InMemory(bytes(4 << 20), remote=True)
    Window(file, 0, file.size).gather(0, (1 << 20, 1024, 1), np.empty((4, 8, 16), "u1"))
    assert file.ranges == [(layer << 20, (layer << 20) + 7 * 1024 + 16) for layer in range(4)]


@pytest.mark.parametrize("can_map", [True, False])
def test_columns_are_read_from_a_disk_even_if_it_maps_nothing(tmp_path, monkeypatch, can_map):
    def refuse(*args, **options):
        raise OSError(errno.ENODEV, "No such device")

    if not can_map:
        monkeypatch.setattr(mmap, "mmap", refuse)
    values = np.arange(20_000, dtype="u4").reshape(20, 1000)
    (tmp_path / "file").write_bytes(bytes(5001) + values.tobytes())
    out = np.empty((20, 7), "u4")
    InputFile(str(tmp_path / "file")).whole().rest(5001).gather(12, (4000, 4), out)
    np.testing.assert_array_equal(out, values[:, 3:10])


@on_both
@pytest.mark.parametrize("new_size", [10, 100_000])
def test_a_file_that_changes_is_named(place, new_size):  # noqa: F811
    (place / "file").write(bytes(100_000))
    if not place.server:
        os.utime(f"{place.url}/file", (0, 0))  # the clock of a file system is coarse
    window = Folder(place.storage).open("file").whole()
    (place / "file").write(b"x" * new_size)
    for read in (
        lambda: window.read_at(50_000, memoryview(bytearray(8))),
        lambda: window.gather(50_000, (1000,), np.empty(8, "u1")),
        lambda: window.rest(50_000).read(8),
    ):
        with pytest.raises(zckpt.CheckpointError, match="/file changed while it was being read"):
            read()


@on_both
def test_a_folder_lists_and_opens_its_files(place):  # noqa: F811
    for name in ("b", "a", "inner/c"):
        (place / name).write(name.encode())
    folder = Folder(place.storage)
    assert (folder.files, folder.folders, folder.child("none").files) == (["a", "b"], ["inner"], [])
    file = folder.open_listed("./inner/c", "an index")
    assert (file.head, file.name, file.folder.files, file.folder.parent().path) == (b"inner/c", "c", ["c"], place.url)
    with pytest.raises(zckpt.CorruptCheckpointError, match="an index names the file 'd', which is missing"):
        folder.open_listed("d", "an index")
