"""The arguments of a conversion, checked before anything is read."""

import contextlib
import logging
import os
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from zckpt.convert.files.sources import locate_companions, locate_source
from zckpt.convert.files.sources.links import keep_last_link
from zckpt.engine.derive.tree import Derive
from zckpt.errors import UsageError
from zckpt.format.dtypes import ITEMSIZE, is_float
from zckpt.storage import Path, StorageOptions, locate
from zckpt.storage.base import Storage

log = logging.getLogger("zckpt")

FORMATS = ("zckpt", "safetensors", "hf", "dcp", "torch", "npz")
INDEX_ENDING = ".safetensors.index.json"
TORCH_ENDINGS = (".pt", ".pth", ".bin", ".ckpt")

_FORMAT_BY_ENDING = {
    ".zckpt": "zckpt",
    ".zarr": "zckpt",
    ".safetensors": "safetensors",
    ".npz": "npz",
    ".dcp": "dcp",
    **dict.fromkeys(TORCH_ENDINGS, "torch"),
}
_FORMAT_BY_OPTION = {
    "packed": "zckpt",
    "compression": "zckpt",
    "max_shard_size": "hf",
    "config_from": "hf",
    "drop_ties": "hf",
}
# An ending that reads as a file type, unlike those of "step.1000" and "model.v2".
_FILE_TYPE = re.compile(r"\.([a-z]{2,}|h5|hdf5|pt2)")
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SIZE = re.compile(r"\s*(?P<number>\d{1,18}(\.\d{1,18})?)\s*((?P<prefix>[KMGT])(?P<binary>I?))?B?\s*")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """All that a format's reader needs to know, beside the file."""

    trust_pickle: bool
    #: A path on the disk that takes temporary files; None for the system's temporary folder.
    spool_near: str | None
    #: False for a load, which leaves nothing behind that would need a warning.
    converting: bool = True
    #: Whether the conversion copies a configuration and a tokenizer, so that it needs no warning about those.
    carries_config: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `convert`, with its defaults filled in."""

    source: Storage
    #: With `overwrite`, this may be a symbolic link, which is then replaced.
    destination: Storage
    to: str
    packed: bool | None
    subtree: str | None
    dtype: str | None
    compression: str | None
    max_shard_size: int
    config_from: Storage | None
    drop_ties: bool
    trust_pickle: bool
    overwrite: bool
    derive: Derive | None

    @property
    def spool_near(self) -> str | None:
        """Temporary files go to the target's disk, since the system's temporary folder may be memory."""
        return None if self.destination.remote else os.path.dirname(self.destination.url)


def parse(
    src: Path,
    dst: Path,
    *,
    to: str | None = None,
    packed: bool | None = None,
    subtree: str | None = None,
    dtype: object = None,
    compression: str | None = None,
    max_shard_size: int | str | None = None,
    config_from: Path | None = None,
    drop_ties: bool = False,
    trust_pickle: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    derive: Derive | None = None,
) -> Request:
    """Check the arguments of `convert`. Raises UsageError."""
    source = locate_source(src, storage_options)
    destination = locate(dst, storage_options)
    if to is None:
        to = _format_by_name(dst)
    if to not in FORMATS:
        raise UsageError(f"to is {to!r:.80}. Use one of {', '.join(FORMATS)}.")
    _check_options_apply(to, destination, packed=packed, compression=compression, max_shard_size=max_shard_size)
    _check_options_apply(to, destination, config_from=config_from, drop_ties=drop_ties or None)
    check_flags(packed=packed, drop_ties=drop_ties, trust_pickle=trust_pickle, overwrite=overwrite)
    if compression not in (None, "none", "zstd", "lz4"):
        raise UsageError(f"compression is {compression!r:.80}. Use 'zstd', 'lz4' or 'none'.")
    if subtree is not None and not (isinstance(subtree, str) and subtree.strip("/")):
        raise UsageError(f"subtree is {subtree!r:.80}. Pass a name such as 'model' or 'app/model'.")
    if destination.remote and to != "zckpt":
        raise UsageError(
            f"{destination.url} is a URL, where only zckpt is written. Write {to} to a disk, and upload it."
        )
    if overwrite:
        destination = keep_last_link(dst, destination)
    return Request(
        source=source,
        destination=destination,
        to=to,
        packed=None if packed is None else bool(packed),
        subtree=subtree,
        dtype=None if dtype is None else dtype_name(dtype),
        compression=compression,
        max_shard_size=parse_size("5GB" if max_shard_size is None else max_shard_size),
        config_from=None if config_from is None else locate_companions(config_from, storage_options),
        drop_ties=bool(drop_ties),
        trust_pickle=bool(trust_pickle),
        overwrite=bool(overwrite),
        derive=derive,
    )


def _format_by_name(dst: Path) -> str:
    name = os.path.basename(os.fsdecode(dst).rstrip("/"))
    ending = os.path.splitext(name)[1].lower()
    if ending in _FORMAT_BY_ENDING:
        return _FORMAT_BY_ENDING[ending]
    if _FILE_TYPE.fullmatch(ending):
        log.warning(
            "zckpt writes no format that ends in %s, so %s becomes a zckpt checkpoint, which is a folder. The others "
            "are safetensors (.safetensors), npz (.npz), torch (%s), dcp (.dcp) and hf. Pass to (--to) to choose one, "
            "or to='zckpt' to keep this name without a warning.",
            ending,
            name,
            ", ".join(TORCH_ENDINGS),
        )
    return "zckpt"


def _check_options_apply(to: str, destination: Storage, **given: object) -> None:
    for option, value in given.items():
        owner = _FORMAT_BY_OPTION[option]
        if value is not None and to != owner:
            raise UsageError(
                f"{option} applies to the format {owner}, and {destination.url} would be written as {to}. "
                f"Leave it out, or pass to={owner!r} (--to {owner})."
            )


def check_flags(**flags: object) -> None:
    """A string such as "false" must not pass for a yes."""
    for option, flag in flags.items():
        if flag not in (None, False, True):
            raise UsageError(f"{option} is {flag!r:.80}. Use True or False.")


def dtype_name(given: Any) -> str:
    """The name of the floating-point type that a `dtype` argument means. Raises UsageError."""
    name = str(given).removeprefix("torch.")
    if not isinstance(given, str):
        with contextlib.suppress(TypeError, ValueError):
            name = np.dtype(given).name
    name = _SHORT_DTYPES.get(name, name)
    choices = [dtype for dtype in ITEMSIZE if is_float(dtype)]
    if name not in choices:
        raise UsageError(f"dtype is {given!r:.80}. Use one of {', '.join(choices)}.")
    return name


def parse_size(given: int | str) -> int:
    """The bytes that a `max_shard_size` argument means. Raises UsageError."""
    size = 0
    if match := _SIZE.fullmatch(str(given).upper()):
        base = 1024 if match["binary"] else 1000
        power = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}[match["prefix"]]
        size = int(Fraction(match["number"]) * base**power)
    if not size:
        raise UsageError(f"max_shard_size is {given!r:.80}. Pass a number of bytes, or text such as '5GB' or '500MiB'.")
    return size
