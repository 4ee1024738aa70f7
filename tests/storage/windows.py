"""Make this process lack what Python lacks on Windows, and then use zckpt. `test_windows.py` runs it."""

import contextlib
import ctypes
import io
import json
import mmap
import os
import shutil
import signal
import sys
import tempfile

# Other packages have their own ways on Windows, which they choose by `sys.platform`.
import ml_dtypes  # noqa: F401
import numcodecs  # noqa: F401
import numpy as np
import typer  # noqa: F401
import zarr  # noqa: F401

POSIX_ONLY = {
    os: """pread preadv pwrite pwritev readv writev fork register_at_fork sched_getaffinity fdatasync statvfs sysconf
        uname getuid geteuid killpg posix_fadvise posix_fallocate O_CLOEXEC O_NONBLOCK O_DIRECTORY O_NOFOLLOW
        O_TMPFILE O_DIRECT O_PATH""",
    signal: "SIGHUP SIGKILL SIGPIPE SIGALRM SIGUSR1 SIGQUIT SIG_BLOCK SIG_UNBLOCK pthread_sigmask pthread_kill alarm",
    mmap: " ".join(name for name in dir(mmap) if name.startswith(("MAP_", "PROT_", "MADV_"))),
}
C_MODULES = ("zckpt.format._sha256", "zckpt.engine.chunks.native._reader")
O_BINARY = 1 << 30


def pretend():
    for name in ("fcntl", "resource", "pwd", "grp", "termios", *C_MODULES):
        sys.modules[name] = None
    real_open, real_library, usage = os.open, ctypes.CDLL, shutil.disk_usage(".")

    def windows_open(path, flags, *args, **options):
        if os.path.isdir(path):
            raise PermissionError(13, "Windows opens no folder", path)
        assert flags & O_BINARY or not os.path.isfile(path), f"{path} was opened as text"
        return real_open(path, flags & ~O_BINARY, *args, **options)

    def windows_library(name, *args, **options):
        if name is None:
            raise TypeError("Windows has no library of the process itself")
        return real_library(name, *args, **options)

    # These two have versions of their own on Windows.
    shutil.disk_usage = lambda _: usage
    tempfile.TemporaryFile = tempfile.NamedTemporaryFile
    os.open, os.O_BINARY, ctypes.CDLL = windows_open, O_BINARY, windows_library
    for module, names in POSIX_ONLY.items():
        for name in names.split():
            with contextlib.suppress(AttributeError):
                delattr(module, name)


def command(*arguments):
    """The exit code of the zckpt command, and what it printed."""
    from zckpt.cli import main

    output = io.StringIO()
    sys.argv = ["zckpt", *arguments]
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            code = main()
        except SystemExit as ended:
            code = ended.code
    return [code, output.getvalue()]


def refusal(write):
    try:
        write()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def blank():
    return {"w": np.zeros((1500, 1000), np.uint32)}


def sums(source):
    import zckpt

    zckpt.load(source, loaded := blank())
    opened = zckpt.open(source)["w"]
    return [int(one.sum(dtype=np.uint64)) for one in (loaded["w"], opened[...], opened[:, ::2])]


def use_the_folder():
    import zckpt

    def save_in_the_run():
        with zckpt.CheckpointManager("run", keep=1) as run:
            run.save(9, blank())

    step = zckpt.CheckpointManager("run").restore(blank())
    reads = ["info plain", "info w.safetensors", "ls run", "verify packed", "diff plain packed", "stats plain"]
    writes = [
        lambda: zckpt.save("new/ckpt", blank()),
        lambda: zckpt.save("plain", blank(), overwrite=True),
        lambda: zckpt.async_save("new", blank()).result(),
        lambda: zckpt.copy("plain", "new"),
        lambda: zckpt.reshard("plain", "new", world_size=2),
        lambda: zckpt.convert("plain", "new.safetensors"),
        lambda: zckpt.convert("plain", "new", to="hf"),
        save_in_the_run,
    ]
    return {
        "sums": [sums(source) for source in ("plain", "packed", "w.safetensors", "w.npz")],
        "step": step,
        "commands": {line: command(*line.split()) for line in reads},
        "refusals": [refusal(write) for write in writes],
        "prune": command("prune", "run", "--keep", "1"),
    }


if __name__ == "__main__":
    pretend()
    print(json.dumps(sums(sys.argv[1]) if sys.argv[1:] else use_the_folder()))
