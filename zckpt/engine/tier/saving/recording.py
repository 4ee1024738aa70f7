"""Notes the files that a rank writes, so that it can offer them to its partners."""

from collections.abc import Callable, Iterable, Iterator

import xxhash

from zckpt.engine.tier.files import FileInfo, describe
from zckpt.format.digests import Bytes
from zckpt.storage.base import Sink, Storage


class RecordingSink(Sink):
    """Hashes each file on its way to the disk, so a partner checks its copy against what was meant to be written.

    `finish` and `close` are left to the owner of the sink behind this one, which takes the partners' files too.
    """

    def __init__(self, sink: Sink, reader: Storage) -> None:
        """`reader` reads what `sink` has written."""
        self._sink = sink
        self._reader = reader
        self.files: dict[str, FileInfo] = {}

    def write(self, key: str, pieces: Iterable[Bytes]) -> None:
        digest = xxhash.xxh3_128()
        size = 0

        def hashed() -> Iterator[Bytes]:
            nonlocal size
            for piece in pieces:
                digest.update(piece)
                size += len(piece)
                yield piece

        self._sink.write(key, hashed())
        self.files[key] = FileInfo(key, size, digest.digest())

    def link(self, key: str, source: Storage, source_key: str) -> bool:
        return self._note(self._sink.link(key, source, source_key), key, source_key)

    def reuse(self, key: str, source: Storage, source_key: str, is_right: Callable[[Storage, str], bool]) -> bool:
        return self._note(self._sink.reuse(key, source, source_key, is_right), key, source_key)

    def adopt(self, key: str, size: int, is_right: Callable[[Storage, str], bool]) -> bool:
        return self._note(self._sink.adopt(key, size, is_right), key, None)

    def _note(self, is_there: bool, key: str, base_key: str | None) -> bool:
        if is_there:
            self.files[key] = describe(self._reader, key, base_key)
        return is_there

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass
