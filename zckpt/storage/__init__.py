"""Files and object stores behind one small interface, each with its commit."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from zckpt.errors import UsageError
from zckpt.format.names import MANIFEST
from zckpt.storage.base import Storage
from zckpt.storage.local.caches import refresh
from zckpt.storage.local.storage import LocalStorage

Path: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_REMOTE_SCHEMES = ("s3", "gs", "az")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def locate(path: Path, storage_options: StorageOptions = None) -> Storage:
    """The storage for a path or URL as a person gives it, of a folder or of the manifest in it.

    Nothing is read or created. Raises UsageError for what cannot name a checkpoint.
    """
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise UsageError(f"{path!r:.80} is not a path. Pass the checkpoint's folder or URL.")
    match = _SCHEME.match(text)
    if match is None:
        if text.startswith(tuple(f"{known}:/" for known in _REMOTE_SCHEMES)):
            raise UsageError(
                f"{text} looks like a URL that went through pathlib and lost a slash. Pass it as a string."
            )
        return _local(text)
    scheme = match[1].lower()
    if scheme in _REMOTE_SCHEMES:
        return _remote(text, storage_options)
    if scheme == "file":
        return _local(_path_of(text))
    raise UsageError(f"{text} has an unknown scheme. Use a path, or one of file://, s3://, gs:// and az://.")


def _local(path: str) -> Storage:
    path = os.path.expanduser(path)
    refresh(path)  # another machine may have changed a symbolic link on the way
    if os.path.basename(path) == MANIFEST and not os.path.isdir(path):
        path = os.path.dirname(path)
    return LocalStorage(os.path.realpath(path))


def _remote(url: str, storage_options: StorageOptions) -> Storage:
    try:
        from zckpt.storage.remote.storage import RemoteStorage
    except ImportError as error:
        raise UsageError(f"{url} needs obstore. Install zckpt with its `cloud` extra.") from error
    return RemoteStorage.at(url.rstrip("/").removesuffix(f"/{MANIFEST}"), storage_options or {})


def _path_of(file_url: str) -> str:
    """Unlike `urlsplit`, this keeps `?` and `#`, which a folder's name may hold."""
    if urlsplit(file_url).netloc not in ("", "localhost"):
        raise UsageError(f"{file_url} names a host. Write an absolute path as file:///path.")
    _, _, after_host = file_url.partition("://")[2].partition("/")
    return unquote(f"/{after_host}", errors="surrogateescape")
