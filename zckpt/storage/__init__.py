"""Folders, object stores, web servers and zip files behind one small interface."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeAlias
from urllib.parse import quote, unquote, urlsplit

from zckpt.errors import CheckpointError, CheckpointNotFoundError, UsageError
from zckpt.format.names import MANIFEST
from zckpt.storage.base import Storage
from zckpt.storage.local.caches import refresh
from zckpt.storage.local.storage import LocalStorage
from zckpt.storage.readonly.storage import ReadOnlyStorage, read_only_error
from zckpt.storage.readonly.unzipping import mentions_a_zip, unzipped, unzipped_run

Path: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_REMOTE_SCHEMES = ("s3", "gs", "az")
_WEB_SCHEMES = ("http", "https")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def locate(path: Path, storage_options: StorageOptions = None) -> Storage:
    """The storage for a path or URL as a person gives it, of a folder or of the manifest in it.

    Nothing is read or created. Raises UsageError for what cannot name a checkpoint, and for a place that is read-only.
    """
    if is_on_the_web(path):
        raise read_only_error(_web(_text_of(path), storage_options).url)
    storage = _folder_or_prefix(path, storage_options)
    if not storage.remote and _lies_in_a_zip(storage.url):
        raise read_only_error(storage.url)
    return storage


def locate_readable(path: Path, storage_options: StorageOptions = None) -> Storage:
    """As `locate`, for a place that will only be read. It may lie on a web server, or in a zip file.

    Finding out whether it is a zip takes some reads. In a bucket, only a name that ends in .zip is tried as one.
    """
    if is_on_the_web(path):
        return _find_on_the_web(_web(_text_of(path), storage_options))
    storage = _folder_or_prefix(path, storage_options)
    return unzipped(storage) if _may_be_zip(storage) else storage


def locate_readable_run(path: Path, storage_options: StorageOptions = None) -> Storage:
    """As `locate_readable`, for the directory of a run. On a web server it lists no steps."""
    storage = _any_place(path, storage_options)
    return unzipped_run(storage) if _may_be_zip(storage) else storage


def locate_readable_folder(path: Path, storage_options: StorageOptions = None) -> Storage:
    """As `locate_readable`, for a folder whose files are read by name. It need not hold a checkpoint."""
    storage = _any_place(path, storage_options)
    return unzipped(storage) if _may_be_zip(storage) else storage


def path_below(path: str, name: str) -> str:
    """The path of a name inside a folder, as a person would give it. An HTTP URL keeps its query at its end."""
    if not name:
        return path
    if not is_on_the_web(path):
        return f"{path.rstrip('/')}/{name}"
    folder, mark, query = path.partition("#")[0].partition("?")
    return f"{folder.rstrip('/')}/{quote(name)}{mark}{query}"


def without_secrets(path: str) -> str:
    """A path as it was given, fit for a message: an HTTP URL loses its user, its password and its query."""
    return _web(path, None).url if is_on_the_web(path) else path


def _any_place(path: Path, storage_options: StorageOptions) -> Storage:
    if is_on_the_web(path):
        return _web(_text_of(path), storage_options)
    return _folder_or_prefix(path, storage_options)


def _folder_or_prefix(path: Path, storage_options: StorageOptions) -> Storage:
    text = _text_of(path)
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
    if scheme == "hf":
        raise read_only_error(text)
    raise UsageError(
        f"{scheme}:// is an unknown scheme. Use a path, or one of file://, s3://, gs:// and az://; for reading, also "
        "http://, https:// and hf://."
    )


def is_on_the_web(path: Path) -> bool:
    """Whether a path is meant as an HTTP URL, even if pathlib has taken a slash from it."""
    return _text_of(path).lstrip().lower().startswith(tuple(f"{scheme}:/" for scheme in _WEB_SCHEMES))


def _text_of(path: Path) -> str:
    """Empty for what is no path at all."""
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""


def _may_be_zip(storage: Storage) -> bool:
    if isinstance(storage, ReadOnlyStorage):
        return mentions_a_zip(storage)
    if storage.remote:
        return mentions_a_zip(storage) and not _holds_checkpoint(storage)
    return os.path.isfile(storage.url) or _lies_in_a_zip(storage.url)


def _lies_in_a_zip(path: str) -> bool:
    return any(outer.suffix.lower() == ".zip" and os.path.isfile(outer) for outer in PurePath(path).parents)


def _find_on_the_web(storage: Storage) -> Storage:
    """A checkpoint, the place in a zip, or a file. Nothing else can be read without a listing."""
    # A server may fail in any way when it is asked for something below a file, so a zip's name is believed at first.
    if not mentions_a_zip(storage) and _holds_checkpoint(storage):
        return storage
    inside = unzipped(storage)
    if inside is not storage:
        return inside
    try:
        storage.as_file()
    except FileNotFoundError as error:
        if not (mentions_a_zip(storage) and _holds_checkpoint(storage)):
            raise CheckpointNotFoundError(
                f"There is no checkpoint at {storage.url}. {error.strerror}. Give the URL of the folder that has "
                f"{MANIFEST}, or one that downloads a zip or a file of weights."
            ) from error
    except OSError:
        pass  # the first read will meet it too, and report it
    return storage


def _holds_checkpoint(storage: Storage) -> bool:
    try:
        with contextlib.suppress(PermissionError):  # S3 answers so for what does not exist
            return storage.holds_checkpoint()
    except OSError as error:
        raise CheckpointError(f"Cannot read {storage.url}: {error}. Check the path and the access to it.") from error
    return False


def _web(url: str, storage_options: StorageOptions) -> Storage:
    from zckpt.storage.readonly.http_client import Address, Client, checked_headers
    from zckpt.storage.readonly.site import Site

    if not _SCHEME.match(url.lstrip()):
        raise UsageError("An HTTP URL went through pathlib and lost a slash. Pass it as a string.")
    if not isinstance(storage_options, Mapping | None):
        raise UsageError(f"storage_options is a {type(storage_options).__name__}. Pass a dict.")
    address = Address.parse(url.strip())
    headers = checked_headers((storage_options or {}).get("http_headers", {}))
    site = Site(Client(address._replace(path=""), functools.partial(dict, headers)), address.origin)
    storage = ReadOnlyStorage(site, address.path)
    if storage.url.endswith(f"/{MANIFEST}"):
        return storage.parent()
    return storage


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
