"""Reading a file of a local folder."""

import os

import pytest

from zckpt.storage import descriptors
from zckpt.storage.base import WrongSizeError
from zckpt.storage.local.storage import LocalStorage


@pytest.mark.parametrize(
    ("key", "error"),
    [("short", WrongSizeError), ("pipe", FileNotFoundError), ("short/below", FileNotFoundError)],
)
def test_a_file_that_is_refused_is_not_left_open(tmp_path, key, error):
    (tmp_path / "short").write_bytes(b"123")
    os.mkfifo(tmp_path / "pipe")
    before = set(descriptors._open)
    with pytest.raises(error), LocalStorage(str(tmp_path)).open(key, [(0, 4)]):
        pass
    assert descriptors._open <= before
