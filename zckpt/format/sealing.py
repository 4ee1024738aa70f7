"""The outside of `manifest.json`, which every version keeps: its seal and its version. `manifest` has the contents.

The file is a JSON object whose first member, the seal, is the SHA-256 of all bytes after that digest.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from zckpt.errors import CheckpointError, CorruptCheckpointError, UnreadableVersionError, UnsupportedVersionError
from zckpt.format.digests import sha256
from zckpt.format.dtypes import FLOAT4_PAIRS

FORMAT_VERSION = "1.1"
KNOWN_FEATURES: frozenset[str] = frozenset({FLOAT4_PAIRS})

SEAL = b'{"manifest_sha256":"'
#: A manifest's first bytes, up to the end of its digest, tell it from any other.
HEAD_BYTES = len(SEAL) + 64
#: What decoding and checking a file's contents raises if they are wrong.
MALFORMED = (msgspec.MsgspecError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
_LFS_POINTER = b"version https://git-lfs"


class _Version(Struct):
    format_version: Annotated[str, Meta(pattern=r"^(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})\Z")]
    # Another major version may give it any form.
    required_features: Any = ()


def seal(body: bytes) -> bytes:
    """Put the digest in front of a JSON object's members."""
    rest = b'",' + body[1:]
    return SEAL + sha256(rest).encode() + rest


def seal_members(members: Mapping[str, object]) -> bytes:
    """A sealed JSON object, with one member to a line."""
    lines = (msgspec.json.encode(name) + b":" + msgspec.json.encode(value) for name, value in members.items())
    return seal(b"{\n" + b",\n".join(lines) + b"}\n")


def unseal(data: bytes, file: str) -> bytes:
    """The JSON of a manifest whose seal is right and whose version can be read. `file` names it in errors."""
    data = _unedited(data)
    if not data.startswith(SEAL) or sha256(data[HEAD_BYTES:]).encode() != data[len(SEAL) : HEAD_BYTES]:
        raise _diagnose(data, file)
    with malformed(file):
        problem = _version_problem(data)
    if problem:
        raise UnsupportedVersionError(f"{file} {problem}. Upgrade zckpt.")
    return data


def rerooted(data: bytes, root: str) -> bytes:
    """A manifest with another root. All else stays as it is, members of later versions too."""
    members = msgspec.json.decode(_unedited(data), type=dict[str, msgspec.Raw]) | {"root": root}
    del members["manifest_sha256"]
    return seal_members(members)


@contextlib.contextmanager
def malformed(file: str) -> Iterator[None]:
    """Report whatever goes wrong while a file's contents are interpreted as damage to that file."""
    try:
        yield
    except CheckpointError:
        raise
    except MALFORMED as error:
        raise CorruptCheckpointError(
            f"{file} is malformed: {broken_rule(error)}. Its digest is right, so the program that wrote it is at "
            "fault; use another checkpoint."
        ) from error


def broken_rule(error: Exception) -> str:
    """One of the `MALFORMED` errors as a clause of a message."""
    return "it nests deeper than the limit" if isinstance(error, RecursionError) else str(error)[:300]


def lfs_remedy(head: bytes) -> str | None:
    """What to say of a file that begins so, if git left a pointer in its place."""
    return "is a Git LFS pointer, not the data. Run `git lfs pull`" if head.startswith(_LFS_POINTER) else None


def _unedited(data: bytes) -> bytes:
    """Undo what git and editors do. JSON holds no raw CR inside a string, so this cannot change a value."""
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _version_problem(data: bytes) -> str | None:
    version = msgspec.json.decode(data, type=_Version)
    if version.format_version.partition(".")[0] != FORMAT_VERSION.partition(".")[0]:
        return f"has format version {version.format_version}, and this zckpt reads versions 1.x"
    unknown = msgspec.convert(version.required_features, set[str]) - KNOWN_FEATURES
    if unknown:
        return f"requires features that this zckpt lacks: {sorted(unknown)[:10]}"
    return None


def _diagnose(data: bytes, file: str) -> CheckpointError:
    """The error for a file whose seal is wrong."""
    remedy = lfs_remedy(data)
    if remedy:
        return CorruptCheckpointError(f"{file} {remedy}.")
    with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
        problem = _version_problem(data)
        if problem:
            return UnreadableVersionError(
                f"{file} {problem}; it also does not match its own digest. If it was edited or damaged, "
                "restore it from a copy; otherwise upgrade zckpt."
            )
    is_blank = not data.strip(b"\0 \n")
    if is_blank or re.search(b"manifest_sha256|format_version", data[:4096]):
        cause = "does not match its own digest: it was damaged, cut short, or edited (reformatting counts)"
    else:
        cause = "is not a zckpt manifest, or is damaged"
    return CorruptCheckpointError(f"{file} {cause}. Restore it from a copy, or use another checkpoint.")
