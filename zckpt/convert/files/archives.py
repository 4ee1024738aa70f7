"""Zip files, which is what npz and torch.save write."""

import struct
import zipfile
import zlib
from collections.abc import Iterable
from typing import BinaryIO

from zckpt.convert.files.inputs import Window

MAGIC = b"PK"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_FIELD_BYTES = 20
_ALIGNMENT = 64
_STEP_BYTES = 4 << 20


def is_stored(member: zipfile.ZipInfo) -> bool:
    return member.compress_type == zipfile.ZIP_STORED


def member_window(archive: Window, member: zipfile.ZipInfo) -> Window:
    """Where the bytes of a member that is not compressed lie."""
    magic, name, extra = _LOCAL_HEADER.unpack(archive.part(member.header_offset, _LOCAL_HEADER.size).readall())
    if magic != b"PK\x03\x04":
        raise ValueError(f"the header of {member.filename!r} is not in its place")
    return archive.part(member.header_offset + _LOCAL_HEADER.size + name + extra, member.file_size)


def check_crc(archive: Window, member: zipfile.ZipInfo) -> None:
    """For a member that is not compressed."""
    data, crc = member_window(archive, member), 0
    while piece := data.read(min(_STEP_BYTES, data.length)):
        crc = zlib.crc32(piece, crc)
    if crc != member.CRC:
        raise ValueError(f"its member {member.filename!r} does not match its CRC-32")


def add_member(archive: zipfile.ZipFile, file: BinaryIO, name: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Append a member whose bytes are aligned, so that readers can map them. `file` is what `archive` writes to."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    padding = -(file.tell() + _LOCAL_HEADER.size + len(name.encode()) + 4 + _ZIP64_FIELD_BYTES) % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(member, "w", force_zip64=True) as stream:
        for piece in pieces:
            stream.write(piece)
    member.extra = b""  # the directory needs no padding
