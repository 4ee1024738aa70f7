"""The format of `torch.save` before torch 1.6, which many models on the Hugging Face hub still have.

Five pickles lie end to end: a magic number, a version, the machine, the state, and the keys of its storages. The
storages follow in that order, each behind the number of its elements. Nothing has a checksum.
"""

import io
from typing import Any

from zckpt.convert.files.members import Member, Origin
from zckpt.convert.files.windows import Window
from zckpt.convert.formats.torch_file import tensors
from zckpt.convert.formats.torch_file.stand_ins import StandIns, stand_in
from zckpt.convert.formats.torch_file.unpickler import Unpickler
from zckpt.convert.state.contents import log

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_COUNT_BYTES = 8
_BUFFER_BYTES = 64 << 10


def load(window: Window, origin: Origin, *, trusted: bool, stand_ins: StandIns | None) -> Any:
    """The first state in the file. Its pickle is read twice, since only its end tells where the storages lie."""
    survey = _Survey(window, origin.path)
    if (survey.next_pickle(), survey.next_pickle()) != (_MAGIC, _VERSION):
        raise ValueError("it does not begin with torch's magic number and version")
    survey.next_pickle()
    state_start = survey.position()
    survey.next_pickle()
    pickled = window.part(state_start, survey.position() - state_start).readall()
    keys = survey.next_pickle()
    storages = _storages(window.rest(survey.position()), origin, {key: survey.sizes[key] for key in keys})

    def find_storage(storage_type: object, key: str, location: str, count: int, view: Any = None) -> object:
        if view is None:
            return storages[key]
        if view not in storages:
            storages[view] = _part_of(storages[key], origin, *view[1:])
        return storages[view]

    return Unpickler(io.BytesIO(pickled), origin.path, find_storage, trusted=trusted, stand_ins=stand_ins).load()


class _Survey:
    """Reads the pickles with a stand-in for everything, to learn their lengths and the sizes of the storages."""

    def __init__(self, window: Window, path: str) -> None:
        self._stream = io.BufferedReader(window.rest(), _BUFFER_BYTES)
        self._path = path
        #: The type of each storage and the number of its elements, by its key.
        self.sizes: dict[str, tuple[object, int]] = {}

    def next_pickle(self) -> Any:
        return Unpickler(self._stream, self._path, self._note, trusted=False, stand_ins=stand_in).load()

    def position(self) -> int:
        return self._stream.tell()

    def _note(self, storage_type: object, key: str, location: str, count: int, view: object = None) -> None:
        self.sizes.setdefault(key, (storage_type, count))


def _storages(window: Window, origin: Origin, sizes: dict[str, tuple[object, int]]) -> dict[str, tensors.Storage]:
    """The storages that lie end to end in a window."""
    storages = {}
    end = 0
    for key, (storage_type, count) in sizes.items():
        dtype = tensors.dtype_of(storage_type)
        length = _COUNT_BYTES + count * dtype.itemsize
        member = _Counted(origin, window.part(end, length), count)
        storages[key] = tensors.Storage(member, dtype, is_big_endian=False)
        end += length
    if end < window.length:  # a program could save several states into one open file, and load them one by one
        log.warning("%s goes on after its state, as if torch.save was called again. The rest is left out.", origin.path)
    return storages


def _part_of(storage: tensors.Storage, origin: Origin, start: int, count: int) -> tensors.Storage:
    """Up to torch 0.4, a storage could be a range of another's elements."""
    itemsize = storage.dtype.itemsize
    window = storage.member.window().part(start * itemsize, count * itemsize)
    return tensors.Storage(_Located(origin, window), storage.dtype, is_big_endian=False)


class _Located(Member):
    def __init__(self, origin: Origin, window: Window) -> None:
        super().__init__(origin, window.length)
        self._located = window

    def _locate(self) -> Window:
        return self._located


class _Counted(Member):
    """A storage behind the number of its elements, which shows that it lies where it is thought to."""

    def __init__(self, origin: Origin, window: Window, count: int) -> None:
        super().__init__(origin, window.rest(_COUNT_BYTES).length)
        self._with_count = window
        self._count = count

    def _locate(self) -> Window:
        found = int.from_bytes(self._with_count.part(0, _COUNT_BYTES).readall(), "little")
        if found != self._count:
            raise ValueError(f"a storage has {found:,} elements, where its pickle has {self._count:,}")
        return self._with_count.rest(_COUNT_BYTES)
