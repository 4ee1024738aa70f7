"""Linux's own NFS client and server, inside User-mode Linux, which needs neither root nor NFS on this machine.

`make nfs-kernel` fetches that kernel. The cases are in `nfs/cases.py`; a word in ZCKPT_NFS_CASES picks some.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.nfs import guest

KERNEL = Path(os.environ.get("ZCKPT_UML") or Path(__file__).parents[2] / ".tools/uml")


def boot(log, init, *arguments):
    """Run a program as the guest's first process, and return what it printed."""
    machine = ["mem=1500M", "rootfstype=hostfs", "ro", "con=null", "con0=null,fd:1", f"uml_dir={log.parent}", "quiet"]
    command = [KERNEL / "usr/bin/linux.uml", *machine, f"init={init}", "--", *arguments]
    with log.open("wb") as output:
        # In a session of its own, since the kernel signals its whole process group when it ends.
        kernel = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            kernel.wait(540)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(kernel.pid, signal.SIGKILL)
        kernel.wait()
    return log.read_text(errors="replace")


@pytest.mark.timeout(1200)
def test_the_cases_pass_on_real_nfs(tmp_path):
    unable = pytest.fail if os.environ.get("ZCKPT_REQUIRE_NFS") == "1" else pytest.skip
    if not (KERNEL / "usr/bin/linux.uml").exists():
        unable("User-mode Linux was not found: run `make nfs-kernel` on Debian or Ubuntu for x86-64")
    if "guest-runs" not in boot(tmp_path / "trial", "/bin/echo", "guest-runs").split():
        unable("User-mode Linux does not run here: it needs ptrace, and a processor whose registers it knows")
    chosen = os.environ.get("ZCKPT_NFS_CASES", "test")
    output = boot(tmp_path / "console", sys.executable, guest.__file__, KERNEL, chosen)
    print(output)
    if f"{guest.RESULT} 0" not in output.splitlines():
        pytest.fail("The guest failed; its output is below", pytrace=False)
