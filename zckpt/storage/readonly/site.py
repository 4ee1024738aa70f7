"""The files of a web server, read in ranges where it allows that.

| The answer to a request for a range | What is done |
|---|---|
| That range, or its first part | It is taken, and the rest is asked for |
| The whole file, plain or compressed | That goes into a temporary copy, which serves the next ranges too |
| A range of the compressed file, or of one of unknown length | The whole file is asked for, and copied |
| A web page | The file counts as missing: many servers answer so in the place of 404 |
"""

import errno
import functools
import itertools
import logging
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from urllib3 import BaseHTTPResponse

from zckpt.format.names import MANIFEST
from zckpt.storage.base import File, FileChangedError, Listing, WrongSizeError
from zckpt.storage.readonly.copies import RecentCopies, TemporaryCopy, require_length
from zckpt.storage.readonly.http_client import Client, RequestError
from zckpt.storage.readonly.storage import Tree
from zckpt.storage.remote.files import RemoteFile
from zckpt.storage.remote.retries import Fault

log = logging.getLogger("zckpt")

_PIECE_BYTES = 1 << 20
# Enough of a file's start to tell a web page by.
_HEAD_BYTES = 256
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|meta|title|script|h1)", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")
# Other values of Content-Encoding, such as "aws-chunked", are mistakes that leave the bytes as they are.
_COMPRESSIONS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress"}
# A whole download of this size is worth a warning.
_LARGE_BYTES = 16 << 20


class _Version(NamedTuple):
    """What tells a file from one that has replaced it."""

    size: int
    #: Its ETag or its time, if the server gives one.
    tag: str | None


class _Part(NamedTuple):
    """Bytes that begin at the start that was asked for."""

    data: memoryview
    version: _Version


class _WholeFile:
    """The copy of a file that came whole. One thread makes it, and the others wait for that one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copy: TemporaryCopy | None = None
        self._tag: str | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self._copy is None else self._copy.size

    def fill(self, response: BaseHTTPResponse) -> "_WholeFile":
        with self._lock:
            if self._copy is None:
                copy = TemporaryCopy()
                for piece in _body_from_start(response):
                    copy.append(piece)
                self._copy, self._tag = copy, _tag_of(response)
        return self

    def part(self, start: int, stop: int) -> _Part | None:
        """None if the download has failed."""
        with self._lock:
            copy = self._copy
        if copy is None:
            return None
        return _Part(copy.read(min(start, copy.size), min(stop, copy.size)), _Version(copy.size, self._tag))


class Site(Tree):
    """What lies below a client's address, shown as `url`. Paths are percent-encoded. `Tree` describes the methods."""

    remote = True

    def __init__(self, client: Client, url: str) -> None:
        self.url = url
        self._client = client
        self._whole_files: RecentCopies[_WholeFile] = RecentCopies()
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self._client, self.url)

    def join(self, path: str, name: str) -> str:
        return super().join(path, quote(name, errors="surrogateescape"))

    def listing(self, path: str) -> Listing:
        return Listing([], [])

    def file(self, path: str) -> File:
        version = self._version_of(path)
        download = functools.partial(self.read_range, path, known=version)
        return RemoteFile(f"{self.url}/{path}", version.size, version.tag, download)

    def read(self, path: str, limit: int) -> bytes:
        return self._client.get(self._on_server(path), None, functools.partial(_take_all, limit=limit))

    def read_range(self, path: str, start: int, stop: int, known: _Version | None = None) -> memoryview:
        """With `known`, raises FileChangedError unless the file is still of that version."""
        pieces = []
        while start < stop:
            data, version = self._part(path, start, stop)
            if known is not None and version != known:
                raise FileChangedError(f"{self.url}/{path} changed while it was being read")
            require_length(version.size, stop)
            pieces.append(data)
            start += len(data)
        if len(pieces) == 1:
            return pieces[0]
        return memoryview(b"".join(pieces))

    def _on_server(self, path: str) -> str:
        return f"{self._client.address.path}/{path}".removeprefix("/")

    def _version_of(self, path: str) -> _Version:
        """By GET, since a signed URL allows no HEAD."""

        def take(response: BaseHTTPResponse) -> _Version | None:
            size = response.length_remaining
            if _is_whole(response) and size is not None and not _compression_of(response):
                _refuse_web_page(response, response.read(_HEAD_BYTES))
                return _Version(size, _tag_of(response))
            part = self._take_part(path, 0, _HEAD_BYTES, response)
            return None if part is None else part.version

        kept = self._kept_part(path, 0, 0)
        if kept is not None:
            return kept.version
        return self._client.get(self._on_server(path), (0, _HEAD_BYTES), take) or self._from_whole(path, 0, 0).version

    def _part(self, path: str, start: int, stop: int) -> _Part:
        """At least one byte from `start` on, unless the file ends there."""
        take = functools.partial(self._take_part, path, start, stop)
        return (
            self._kept_part(path, start, stop)
            or self._client.get(self._on_server(path), (start, stop), take)
            or self._from_whole(path, start, stop)
        )

    def _kept_part(self, path: str, start: int, stop: int) -> _Part | None:
        whole = self._whole_files.find(path)
        return None if whole is None else whole.part(start, stop)

    def _take_part(self, path: str, start: int, stop: int, response: BaseHTTPResponse) -> _Part | None:
        """None if only the whole file will do. So it is after 416 too, which may speak of the compressed length."""
        if _is_whole(response):
            return self._keep(path, response).part(start, stop)
        stated = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
        if response.status == 416 or stated is None or _compression_of(response):
            return None
        first, last, size = map(int, stated.groups())
        if first != start or last < first:
            return None
        data = _take_bytes(response, min(stop, last + 1) - start)
        if start == 0:
            _refuse_web_page(response, bytes(data[:_HEAD_BYTES]))
        return _Part(data, _Version(size, _tag_of(response)))

    def _from_whole(self, path: str, start: int, stop: int) -> _Part:
        part = self._client.get(self._on_server(path), None, functools.partial(self._keep, path)).part(start, stop)
        assert part is not None
        return part

    def _keep(self, path: str, response: BaseHTTPResponse) -> _WholeFile:
        if (response.length_remaining or 0) > _LARGE_BYTES and not self._has_warned:
            self._has_warned = True
            log.warning("%s/%s cannot be read in ranges. Such files are downloaded whole, into TMPDIR.", self.url, path)
        if path.endswith(MANIFEST):  # it tells which checkpoint is there now
            return _WholeFile().fill(response)
        return self._whole_files.get(path, _WholeFile).fill(response)


def _take_all(response: BaseHTTPResponse, limit: int) -> bytes:
    pieces = []
    size = 0
    for piece in _body_from_start(response):
        size += len(piece)
        to_come = 0 if _compression_of(response) else response.length_remaining or 0
        if size + to_come > limit:
            raise WrongSizeError(f"it has more than the {limit} bytes that it may have")
        pieces.append(piece)
    return b"".join(pieces)


def _take_bytes(response: BaseHTTPResponse, length: int) -> memoryview:
    data = np.empty(length, np.uint8).data
    done = 0
    while done < length:
        piece = response.read(min(_PIECE_BYTES, length - done))
        if not piece:
            raise RequestError("The server broke off its answer", Fault(is_broken=True))
        data[done : done + len(piece)] = piece
        done += len(piece)
    return data


def _body_from_start(response: BaseHTTPResponse) -> Iterator[bytes]:
    """The pieces of a whole file, decompressed."""
    if response.status != 200:
        raise OSError(f"The server answered {response.status} to a request for a whole file")
    unknown = _compression_of(response) - set(response.CONTENT_DECODERS)
    if unknown:
        raise OSError(f"The server compresses with {min(unknown)}, though it was asked not to. Turn that off for it")
    head = response.read(_HEAD_BYTES)
    _refuse_web_page(response, head)
    return itertools.chain([head], iter(functools.partial(response.read, _PIECE_BYTES), b""))


def _refuse_web_page(response: BaseHTTPResponse, head: bytes) -> None:
    """The type alone is not enough: some servers give it to any file whose name has no known ending."""
    if "html" in response.headers.get("content-type", "").lower() and _WEB_PAGE.match(head):
        raise FileNotFoundError(errno.ENOENT, "The server answered with a web page, and not with the file")


def _is_whole(response: BaseHTTPResponse) -> bool:
    """Some servers send a range with the status 200."""
    return response.status == 200 and "content-range" not in response.headers


def _compression_of(response: BaseHTTPResponse) -> set[str]:
    names = response.headers.get("content-encoding", "").lower().split(",")
    return {name.strip() for name in names} & _COMPRESSIONS


def _tag_of(response: BaseHTTPResponse) -> str | None:
    return response.headers.get("etag") or response.headers.get("last-modified")
