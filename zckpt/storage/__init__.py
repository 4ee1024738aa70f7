"""Files and object stores behind one small interface, each with its commit."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from zckpt.errors import UsageError
from zckpt.format.names import MANIFEST
from zckpt.storage.base import Storage
from zckpt.storage.local.storage import LocalStorage

Path: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_REMOTE_SCHEMES = ("s3", "gs", "az")


def locate(path: Path, storage_options: StorageOptions = None) -> Storage:
    """The storage for a path or URL as a person gives it. Nothing is read or created."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise UsageError(f"{path!r:.80} is not a path. Pass the checkpoint's folder or URL.")
    scheme = match[1].lower() if (match := re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", text)) else None
    if scheme in _REMOTE_SCHEMES:
        try:
            from zckpt.storage.remote.storage import RemoteStorage
        except ImportError as error:
            raise UsageError(f"{text} needs obstore. Install zckpt with its `cloud` extra.") from error
        return RemoteStorage.at(text.rstrip("/").removesuffix(f"/{MANIFEST}"), storage_options or {})
    if scheme == "file":
        if urlsplit(text).netloc not in ("", "localhost"):
            raise UsageError(f"{text} names a host. Write an absolute path as file:///path.")
        text = unquote("/" + text.partition("://")[2].partition("/")[2], errors="surrogateescape")
    elif scheme:
        raise UsageError(f"{text} has an unknown scheme. Use a path, or one of file://, s3://, gs:// and az://.")
    elif text.startswith(tuple(f"{known}:/" for known in _REMOTE_SCHEMES)):
        raise UsageError(f"{text} looks like a URL that went through pathlib and lost a slash. Pass it as a string.")
    text = os.path.expanduser(text)
    if os.path.basename(text) == MANIFEST and not os.path.isdir(text):
        text = os.path.dirname(text)
    return LocalStorage(os.path.realpath(text))
