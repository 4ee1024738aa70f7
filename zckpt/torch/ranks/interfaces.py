"""This host's network interfaces, from getifaddrs(3). Python itself can list their names, but not their addresses."""

import ctypes
import ipaddress
import os
import socket
import sys
from typing import NamedTuple

_IS_UP = 0x1
#: Where a `struct sockaddr` of each family has its address.
_ADDRESS_BYTES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


class Interface(NamedTuple):
    """One address of an interface, such as `("eth0", "10.0.0.5")`."""

    name: str
    address: str


class _Entry(ctypes.Structure):
    """The start of `struct ifaddrs`, which is the same on Linux and macOS."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def list_interfaces() -> list[Interface]:
    """The addresses of the interfaces that are up, IPv4 first. None are known on Windows."""
    if sys.platform == "win32":
        return []
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    found = []
    try:
        pointer = first.value
        while pointer:
            entry = _Entry.from_address(pointer)
            address = _address_of(entry)
            if address and entry.flags & _IS_UP:
                found.append(Interface(os.fsdecode(entry.name), address))
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)
    return sorted(found, key=lambda interface: ":" in interface.address)


def _address_of(entry: _Entry) -> str | None:
    """None for what is no IP address, and for a link-local IPv6 address, which is of no use without its interface."""
    if not entry.address:
        return None
    start = ctypes.string_at(entry.address, 2)
    # The BSDs put a length before the family.
    family = int.from_bytes(start, sys.byteorder) if sys.platform == "linux" else start[1]
    for known, place in _ADDRESS_BYTES.items():
        if family == known:
            address = ipaddress.ip_address(ctypes.string_at(entry.address, place.stop)[place])
            return None if address.version == 6 and address.is_link_local else str(address)
    return None
