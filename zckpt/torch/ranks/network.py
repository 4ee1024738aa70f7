"""Which of this host's addresses the other ranks are to use. The first rule that gives one decides.

1. `GLOO_SOCKET_IFNAME`.
2. `NCCL_SOCKET_IFNAME`, if an interface matches it.
3. Loopback, if all ranks share this host.
4. What the host's name resolves to, unless that is loopback, as it is on Debian and in many containers.
5. The address from which this host reaches the store's host, or else another rank.
6. The first interface that leads outside.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import xxhash

from zckpt.torch.ranks.interfaces import Interface, list_interfaces

_LOOPBACK = "127.0.0.1"
# Bridges for containers and virtual machines have the same address on every host.
_LOCAL_BRIDGES = ("docker", "virbr", "br-")


def choose_address(landmarks: Sequence[str], *, is_only_host: bool) -> str:
    """This rank's address. `landmarks` are hosts that the others can reach. Raises OSError if the setting is wrong."""
    interfaces = list_interfaces()
    setting = os.environ.get("GLOO_SOCKET_IFNAME")
    if setting and interfaces:
        return _named_address(setting, interfaces)
    allowed = _allowed_by_nccl(os.environ.get("NCCL_SOCKET_IFNAME", ""), interfaces)
    if is_only_host and not allowed:
        return _LOOPBACK
    candidates = [one.address for one in sorted(allowed or interfaces, key=_preference)]
    if len(candidates) == 1:
        return candidates[0]
    for address in [*_resolve(socket.gethostname()), *_routes_to(landmarks)]:
        # Where interfaces cannot be listed, as on Windows, the host's name is taken at its word.
        if not is_loopback(address) and (address in candidates or not interfaces):
            return address
    return candidates[0] if candidates else _LOOPBACK


def _named_address(setting: str, interfaces: Sequence[Interface]) -> str:
    """gloo spreads its traffic over a list of interfaces. zckpt takes the first."""
    name = setting.split(",")[0]
    for interface in interfaces:
        if interface.name == name:
            return interface.address
    known = ", ".join(dict.fromkeys(interface.name for interface in interfaces))
    raise OSError(f"GLOO_SOCKET_IFNAME is {setting!r}, but this host has no address on {name!r}. Use one of {known}")


def _allowed_by_nccl(setting: str, interfaces: Sequence[Interface]) -> list[Interface]:
    """`eth,ib` are prefixes, `=eth0,ib0` are whole names, and a `^` before either means all others."""
    is_exclusion = setting.startswith("^")
    setting = setting.removeprefix("^")
    is_exact = setting.startswith("=")
    names = tuple(name for name in setting.removeprefix("=").split(",") if name)
    if not names:
        return []

    def is_listed(interface: Interface) -> bool:
        return interface.name in names if is_exact else interface.name.startswith(names)

    return [interface for interface in interfaces if is_listed(interface) != is_exclusion]


def _preference(interface: Interface) -> tuple[bool, bool]:
    return is_loopback(interface.address), interface.name.startswith(_LOCAL_BRIDGES)


def _resolve(host: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _routes_to(hosts: Sequence[str]) -> list[str]:
    """The addresses that packets to these hosts would come from. Connecting a UDP socket sends nothing."""
    sources = []
    for host in hosts:
        for address in _resolve(host):
            with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
                probe.connect((address, 1))
                sources.append(probe.getsockname()[0])
    return sources


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(address: str) -> bool:
    """Whether the address means "this host" to whoever uses it."""
    return ipaddress.ip_address(address).is_loopback


def machine_name() -> str:
    """The same for the processes of one host. Its name alone will not do: many hosts are called localhost."""
    boot = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"{socket.gethostname()} {boot}"))


def stack_name() -> str:
    """The same for processes that reach one another over loopback, which containers on one host may not."""
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = os.stat("/proc/thread-self/ns/net").st_ino
    return f"{machine_name()} {namespace}"
