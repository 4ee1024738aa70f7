"""Small runs, and what befalls them."""

import errno
import os

from tests.support.disk import WRITES, Disk, state_at
from zckpt import CheckpointManager


def fill(directory, *steps, **options):
    with CheckpointManager(directory, **options) as run:
        return [step for step in steps if run.save(step, state_at(step))]


def damage(directory, step, file="arrays/bias/c.0"):
    path = directory / f"step_{step:08d}" / file
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


class Full(Disk):
    def handle(self, call, perform):
        if call.name in WRITES and "/data/" in call.path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return perform()


class Unreadable(Disk):
    """The chunks of one step cannot be opened."""

    def __init__(self, root, step):
        super().__init__(root)
        self._folder = f"step_{step:08d}/arrays"

    def handle(self, call, perform):
        if call.name == "open" and self._folder in call.path:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return perform()


class Pinned(Disk):
    """One step cannot be renamed, as in a lower layer of a container's image."""

    def __init__(self, root, step, code=errno.EXDEV):
        super().__init__(root)
        self._name, self._code = f"/step_{step:08d}", code

    def handle(self, call, perform):
        if call.name == "rename" and call.path.endswith(self._name):
            raise OSError(self._code, os.strerror(self._code))
        return perform()
