"""The arguments of a conversion, checked before anything is read."""

import contextlib
import os
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from zckpt.errors import UsageError
from zckpt.format.dtypes import ITEMSIZE, is_float
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.base import Storage

FORMATS = ("zckpt", "safetensors", "hf", "dcp", "torch", "npz")
INDEX_ENDING = ".safetensors.index.json"

TORCH_ENDINGS = (".pt", ".pth", ".bin", ".ckpt")
_BY_ENDING = {".safetensors": "safetensors", ".npz": "npz", ".dcp": "dcp"} | dict.fromkeys(TORCH_ENDINGS, "torch")
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*(?:([KMGT])(I?))?B?\s*")


@dataclass(frozen=True, kw_only=True)
class Request:
    source: Storage
    destination: Storage
    to: str
    packed: bool | None
    subtree: str | None
    dtype: str | None
    compression: str | None
    max_shard_size: int
    trust_pickle: bool
    overwrite: bool


def parse(
    src: Path,
    dst: Path,
    *,
    to: str | None = None,
    packed: bool | None = None,
    subtree: str | None = None,
    dtype: Any = None,
    compression: str | None = None,
    max_shard_size: int | str | None = None,
    trust_pickle: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Request:
    source, destination = _locate_source(src, storage_options), locate(dst, storage_options)
    if to is None:
        to = _BY_ENDING.get(os.path.splitext(os.fsdecode(dst).rstrip("/"))[1].lower(), "zckpt")
    if to not in FORMATS:
        raise UsageError(f"to is {to!r:.80}. Use one of {', '.join(FORMATS)}.")
    for option, value, owner in (
        ("packed", packed, "zckpt"),
        ("compression", compression, "zckpt"),
        ("max_shard_size", max_shard_size, "hf"),
    ):
        if value is not None and to != owner:
            raise UsageError(
                f"{option} applies to the format {owner}, and {destination.url} would be written as {to}. "
                f"Leave it out, or pass to={owner!r} (--to {owner})."
            )
    # A string such as "false" must not pass for a yes.
    for option, flag in (("packed", packed), ("trust_pickle", trust_pickle), ("overwrite", overwrite)):
        if flag not in (None, False, True):
            raise UsageError(f"{option} is {flag!r:.80}. Use True or False.")
    if compression not in (None, "none", "zstd", "lz4"):
        raise UsageError(f"compression is {compression!r:.80}. Use 'zstd', 'lz4' or 'none'.")
    if subtree is not None and not (isinstance(subtree, str) and subtree.strip("/")):
        raise UsageError(f"subtree is {subtree!r:.80}. Pass a name such as 'model' or 'app/model'.")
    if destination.remote and to != "zckpt":
        raise UsageError(
            f"{destination.url} is a URL, where only zckpt is written. Write {to} to a disk, and upload it."
        )
    return Request(
        source=source,
        destination=destination,
        to=to,
        packed=None if packed is None else bool(packed),
        subtree=subtree,
        dtype=None if dtype is None else _dtype(dtype),
        compression=compression,
        max_shard_size=_size("5GB" if max_shard_size is None else max_shard_size),
        trust_pickle=bool(trust_pickle),
        overwrite=bool(overwrite),
    )


def _locate_source(src: Path, storage_options: StorageOptions) -> Storage:
    source = locate(src, storage_options)
    folder, name = os.path.split(os.fsdecode(src))
    if not source.remote and name.endswith(INDEX_ENDING):
        # In Hugging Face's cache an index is a link, and its shards lie beside the link, not beside its target.
        return locate(folder or ".").child(name)
    return source


def _dtype(given: Any) -> str:
    name = str(given).removeprefix("torch.")
    if not isinstance(given, str):
        with contextlib.suppress(TypeError, ValueError):
            name = np.dtype(given).name
    name = _SHORT_DTYPES.get(name, name)
    choices = list(filter(is_float, ITEMSIZE))
    if name not in choices:
        raise UsageError(f"dtype is {given!r:.80}. Use one of {', '.join(choices)}.")
    return name


def _size(given: int | str) -> int:
    if match := _SIZE.fullmatch(str(given).upper()):
        number, prefix, is_binary = match.groups()
        unit = (1024 if is_binary else 1000) ** ("KMGT".index(prefix) + 1) if prefix else 1
        if size := int(Fraction(number) * unit):
            return size
    raise UsageError(f"max_shard_size is {given!r:.80}. Pass a number of bytes, or text such as '5GB' or '500MiB'.")
