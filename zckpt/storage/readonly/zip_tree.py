"""The members of a zip file, wherever that lies.

A zip is its members end to end, each behind a local header, and then a directory that lists them. `zipfile` reads the
directory, and inflates. A stored member is read in ranges. A deflated one is inflated from its start as far as it is
needed, into a temporary copy.

A checkpoint's blocks have digests. A file in another format has only its member's CRC-32, so `file` reads all of it
before it gives any byte.
"""

import errno
import functools
import io
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Collection
from typing import Any, cast

import numpy as np

from zckpt.errors import CheckpointError, CorruptCheckpointError, UsageError
from zckpt.storage.base import File, FileChangedError, Listing, Storage, WrongSizeError
from zckpt.storage.readonly.copies import RecentCopies, TemporaryCopy, require_length
from zckpt.storage.readonly.storage import Tree
from zckpt.storage.remote.files import Download, RemoteFile

_LOCAL_MAGIC = b"PK\x03\x04"
# The magic, and the lengths of the name and of the extra fields that follow the header.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The flags of a member.
_ENCRYPTED = 1
_UTF8_NAME = 1 << 11
# About 200,000 members. Each takes five times as much memory as its entry.
_MOST_DIRECTORY_BYTES = 24 << 20
# A member up to this size is fetched together with its header, and is inflated in memory.
_SMALL_BYTES = 256 << 10
# What a local header's extra fields usually stay under.
_EXTRA_BYTES = 128
_PIECE_BYTES = 2 << 20
# Fetched beyond what a piece is likely to need, to save a second request.
_SPARE_BYTES = 32 << 10


class ZipTree(Tree):
    """The zip that lies at a storage's path. Nothing is read until it is needed. `Tree` describes the methods."""

    def __init__(self, place: Storage) -> None:
        self.url = place.url
        self.remote = place.remote
        self._place = place
        self._data_starts: dict[str, int] = {}
        self._tested: set[str] = set()
        self._inflating: RecentCopies[_Inflating] = RecentCopies()

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipTree, (self._place,)

    @functools.cached_property
    def _file(self) -> File:
        return self._place.as_file()

    @functools.cached_property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            with zipfile.ZipFile(_Stream(self._read_directory, self._file.size)) as archive:
                named = {_path_of(member): member for member in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            # `zipfile` takes any failure to read the end for a sign that this is no zip.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise CorruptCheckpointError(
                f"{self.url} is a zip file that is cut short or damaged ({error}). Download or copy it again."
            ) from error
        return {path: member for path, member in named.items() if path and not path.endswith("/")}

    def is_zip(self) -> bool:
        """Whether there is a file, and it begins as a zip does."""
        try:
            return self._file.size > _LOCAL_HEADER.size and _read(self._file, 0, len(_LOCAL_MAGIC)) == _LOCAL_MAGIC
        except FileNotFoundError:
            return False

    def paths(self) -> Collection[str]:
        """Those of all members that are files."""
        return self._members.keys()

    def listing(self, path: str) -> Listing:
        prefix = self.join(path, "")
        below = [one.removeprefix(prefix) for one in self._members if one.startswith(prefix)]
        folders = {one.partition("/")[0] for one in below if "/" in one}
        return Listing(sorted(folders), sorted(one for one in below if "/" not in one))

    def file(self, path: str) -> File:
        member = self._member(path)
        download = functools.partial(self._read_tested, path)
        return RemoteFile(f"{self.url}/{path}", member.file_size, str(member.CRC), download)

    def read(self, path: str, limit: int) -> bytes:
        size = self._member(path).file_size
        if size > limit:
            raise WrongSizeError(f"it has {size} bytes, and may have {limit} at most")
        data = bytes(self.read_range(path, 0, size))
        self._require_crc(path, zlib.crc32(data))
        return data

    def read_range(self, path: str, start: int, stop: int) -> memoryview:
        member = self._member(path)
        require_length(member.file_size, stop)
        self._require_readable(path, member)
        if member.compress_type == zipfile.ZIP_STORED:
            return self._read_stored(path, start, stop)
        try:
            if max(member.file_size, member.compress_size) <= _SMALL_BYTES:
                stored = io.BytesIO(self._read_stored(path, 0, member.compress_size))
                data = zipfile.ZipExtFile(stored, "r", member).read(member.file_size)
                require_length(len(data), stop)
                return memoryview(data)[start:stop]
            inflating = self._inflating.get(path, lambda: _Inflating(self._file, self._data_start(path), member))
            return inflating.read(start, stop)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise self._damage(path, f"does not inflate ({error})") from error

    def _read_tested(self, path: str, start: int, stop: int) -> memoryview:
        if path not in self._tested:
            size = self._member(path).file_size
            crc = 0
            for offset in range(0, size, _PIECE_BYTES):
                crc = zlib.crc32(self.read_range(path, offset, min(size, offset + _PIECE_BYTES)), crc)
            self._require_crc(path, crc)
            self._tested.add(path)
        return self.read_range(path, start, stop)

    def _require_crc(self, path: str, crc: int) -> None:
        if crc != self._member(path).CRC:
            raise self._damage(path, "does not match its CRC-32")

    def _member(self, path: str) -> zipfile.ZipInfo:
        if path not in self._members:
            raise FileNotFoundError(errno.ENOENT, "No such member", f"{self.url}/{path}")
        return self._members[path]

    def _require_readable(self, path: str, member: zipfile.ZipInfo) -> None:
        if member.flag_bits & _ENCRYPTED:
            raise UsageError(f"{self.url}/{path} is encrypted. Unzip it with its password, and name the folder.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UsageError(
                f"{self.url}/{path} is compressed by method {member.compress_type}, and zckpt reads only stored and "
                "deflated members. Unzip it, and name the folder."
            )
        if not 0 <= member.header_offset <= self._file.size - _LOCAL_HEADER.size - member.compress_size:
            raise self._damage(path, "lies outside the zip")

    def _read_stored(self, path: str, start: int, stop: int) -> memoryview:
        """Bytes of a member as they lie in the zip."""
        member = self._members[path]
        if path not in self._data_starts and member.compress_size <= _SMALL_BYTES:
            guess = member.header_offset + _LOCAL_HEADER.size + len(path) + _EXTRA_BYTES + stop
            with_header = _read(self._file, member.header_offset, min(guess, self._file.size))
            skipped = self._data_start(path, with_header) - member.header_offset
            if skipped + stop <= len(with_header):
                return with_header[skipped + start : skipped + stop]
        data_start = self._data_start(path)
        return _read(self._file, data_start + start, data_start + stop)

    def _data_start(self, path: str, header: memoryview | None = None) -> int:
        """Where a member's bytes begin. Only its local header tells, which the caller may have read already."""
        if path not in self._data_starts:
            member = self._members[path]
            if header is None:
                header = _read(self._file, member.header_offset, member.header_offset + _LOCAL_HEADER.size)
            magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(header)
            start = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
            if magic != _LOCAL_MAGIC or start + member.compress_size > self._file.size:
                raise self._damage(path, "is not where the zip's directory has it")
            self._data_starts[path] = start
        return self._data_starts[path]

    def _read_directory(self, start: int, stop: int) -> memoryview:
        if stop - start > _MOST_DIRECTORY_BYTES:
            raise UsageError(
                f"The directory of {self.url} has over {_MOST_DIRECTORY_BYTES >> 20} MiB: too many members. Unzip it, "
                "or zip a packed checkpoint."
            )
        return _read(self._file, start, stop)

    def _damage(self, path: str, what: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.url}/{path} {what}. The zip is damaged: download or copy it again.")


def _read(file: File, start: int, stop: int) -> memoryview:
    data = np.empty(stop - start, np.uint8).data
    try:
        file.read_into(start, data)
    except FileChangedError as error:
        raise CheckpointError(f"{file.url} changed while it was being read. Open it again.") from error
    return data


def _path_of(member: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, and some tools on Windows put backslashes in them."""
    name = member.filename
    if not member.flag_bits & _UTF8_NAME:
        name = name.encode("cp437", errors="replace").decode(errors="surrogateescape")
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


class _Stream(io.RawIOBase):
    """A file that is read in ranges, with the position that `zipfile` wants."""

    def __init__(self, download: Download, size: int) -> None:
        self._download = download
        self._size = size
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        if stop <= self._position:
            return b""
        data = bytes(self._download(self._position, stop))
        self._position = stop
        return data


class _Deflated:
    """The stored bytes of a member, in order.

    `zipfile` asks for as many as it is to give, and keeps what is left over. This gives about as many as it needs.
    """

    def __init__(self, file: File, data_start: int, member: zipfile.ZipInfo) -> None:
        self._file = file
        self._position = data_start
        self._ratio = member.compress_size / max(1, member.file_size)

    def seekable(self) -> bool:
        return False

    def read(self, size: int) -> bytes:
        length = min(size, int(size * self._ratio) + _SPARE_BYTES)
        data = bytes(_read(self._file, self._position, self._position + length))
        self._position += length
        return data


class _Inflating:
    """A deflated member, and a copy of what has been inflated so far."""

    def __init__(self, file: File, data_start: int, member: zipfile.ZipInfo) -> None:
        self._file = file
        self._data_start = data_start
        self._member = member
        self._lock = threading.Lock()
        self._progress: tuple[zipfile.ZipExtFile, TemporaryCopy] | None = None
        self.nbytes = 0

    def read(self, start: int, stop: int) -> memoryview:
        with self._lock:
            stream, copy = self._progress or (self._begin(), TemporaryCopy())
            self._progress = None  # after a failure the two may not agree, so the next read begins anew
            while copy.size < stop:
                piece = stream.read(min(_PIECE_BYTES, stop - copy.size))
                if not piece:
                    break
                copy.append(piece)
            self._progress, self.nbytes = (stream, copy), copy.size
        return copy.read(start, stop)

    def _begin(self) -> zipfile.ZipExtFile:
        """Unlike a stream of `ZipFile.open`, it shares no lock with other members. Its last read checks the CRC-32."""
        return zipfile.ZipExtFile(cast(Any, _Deflated(self._file, self._data_start, self._member)), "r", self._member)
