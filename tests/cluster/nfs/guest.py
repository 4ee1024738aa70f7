"""The first process of a User-mode Linux guest: starts Linux's NFS server, and runs `cases.py` against it.

The guest sees the host's files read-only, and has no network but its own loopback. nfs-utils is not needed: this
gives the kernel the answers that `exportfs` and `rpc.mountd` would.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

#: Writable memory, in a folder that every system has and that holds neither Python nor the checkout.
SCRATCH = Path("/dev/shm")
EXPORT = SCRATCH / "export"
#: The start of the line that has pytest's exit code.
RESULT = "pytest ended with"
LIBC = ctypes.CDLL(None, use_errno=True)

_FOREVER = 2**31 - 1
# NFSEXP_INSECURE_PORT, NFSEXP_NOSUBTREECHECK and NFSEXP_FSID: `insecure,no_subtree_check,fsid=0` in /etc/exports.
_EXPORT_FLAGS = 0x2 | 0x400 | 0x2000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_POWER_OFF = 0x4321FEDC


def checked(result, what):
    if result != 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def mount(kind, target, *, source="none", flags=0, options=b""):
    os.makedirs(target, exist_ok=True)
    checked(LIBC.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options), f"mount {target}")


def _load_modules(folder, names):
    needs = dict(line.split(":") for line in (folder / "modules.dep").read_text().splitlines())
    paths = {Path(path).stem: path for path in needs}
    in_order = [path for name in names for path in (*reversed(needs[paths[name]].split()), paths[name])]
    for path in dict.fromkeys(in_order):
        image = (folder / path).read_bytes()
        checked(LIBC.init_module(image, ctypes.c_ulong(len(image)), b""), path)


def _start_server():
    mount("tmpfs", EXPORT)
    mount("nfsd", "/proc/fs/nfsd")
    # No delegations: all mounts are one client to the server, which would therefore never recall any.
    Path("/proc/sys/fs/leases-enable").write_text("0")
    answers = {
        "auth.unix.ip": f"nfsd 127.0.0.1 {_FOREVER} nodes",
        "nfsd.export": f"nodes {EXPORT} {_FOREVER} {_EXPORT_FLAGS} 65534 65534 0",
        "nfsd.fh": f"nodes 1 \\x00000000 {_FOREVER} {EXPORT}",
    }
    for cache, answer in answers.items():
        Path(f"/proc/net/rpc/{cache}/channel").write_text(f"{answer}\n")
    Path("/proc/fs/nfsd/versions").write_text("-3 +4\n")
    with socket.create_server(("127.0.0.1", 2049)) as listener:
        Path("/proc/fs/nfsd/portlist").write_text(f"{listener.fileno()}\n")
    Path("/proc/fs/nfsd/threads").write_text("4\n")
    with contextlib.suppress(OSError):  # there may be no grace period to end
        Path("/proc/fs/nfsd/v4_end_grace").write_text("Y\n")


def main(kernel_folder, chosen):
    assert os.getpid() == 1, "this changes the machine that it runs on, and is meant for a guest"
    mount("proc", "/proc")
    mount("tmpfs", SCRATCH)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    socket.sethostname("localhost")
    _load_modules(Path(kernel_folder, "usr/lib/uml/modules", os.uname().release), ["nfsd", "nfsv4"])
    _start_server()
    checkout = Path(__file__).parents[3]
    os.chdir(checkout)
    sys.path[0] = str(checkout)
    os.environ.update(TMPDIR=str(SCRATCH), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", GLOO_SOCKET_IFNAME="lo")
    import pytest

    options = ["-v", "--color=no", "--noconftest", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning"]
    code = pytest.main([*options, "tests/cluster/nfs/cases.py", "-k", chosen])
    print(RESULT, int(code), flush=True)
    LIBC.reboot(_POWER_OFF)


if __name__ == "__main__":
    main(*sys.argv[1:3])  # the kernel appends arguments of its own
