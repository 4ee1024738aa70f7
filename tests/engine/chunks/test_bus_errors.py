"""The handler that guards mapped files keeps out of the way of the rest of the process."""

import signal
import subprocess
import sys

import pytest

from zckpt.engine.chunks import native

pytestmark = pytest.mark.skipif(
    native.reader is None or sys.platform != "linux", reason="only the compiled reader maps files, and only on Linux"
)

PRELUDE = """
import ctypes, faulthandler, mmap, os, tempfile, threading
from zckpt.engine.chunks.native import reader

ours, other = tempfile.NamedTemporaryFile(), tempfile.TemporaryFile()
for file in (ours, other):
    file.truncate(4 << 20)
doomed = mmap.mmap(other.fileno(), 0)
other.truncate(0)
scratch = memoryview(bytearray(1 << 18))

def read(times=1, length=4 << 20, targets=()):
    return reader.run([(ours.fileno(), 0, length, len(targets))] * times, list(targets), 1 << 18, 0, scratch, True)

def is_mapped():
    return ours.name in open("/proc/self/maps").read()

def catches_sigbus():
    return int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16) >> 6 & 1

def during_a_read(action):
    while True:
        thread = threading.Thread(target=read, args=(300,))
        thread.start()
        while thread.is_alive():
            if is_mapped():
                action()
                return thread.join()
"""


def ending_of(script, folder):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("script", "reports"),
    [
        ("during_a_read(lambda: doomed[0])", 0),
        ("faulthandler.enable(); during_a_read(lambda: doomed[0])", 1),
        ("during_a_read(faulthandler.enable); assert read() and read(length=8 << 20) is None; doomed[0]", 1),
    ],
    ids=["no handler", "a handler from before", "a handler from meanwhile"],
)
def test_a_bus_error_of_other_code_takes_its_usual_course(tmp_path, script, reports):
    ended = ending_of(script, tmp_path)
    assert ended.returncode == -signal.SIGBUS, ended.stderr
    assert ended.stderr.count("Fatal Python error: Bus error") == reports
    assert not reports or "in read" not in ended.stderr.partition("Current thread")[2]


def test_a_handler_that_other_code_has_noted_and_put_back_does_not_call_itself(tmp_path):
    script = """
libc, noted = ctypes.PyDLL(None), ctypes.create_string_buffer(256)
while not any(noted.raw[:8]):
    during_a_read(lambda: libc.sigaction(7, None, noted))
libc.sigaction(7, noted, None)
assert read()
doomed[0]
"""
    ended = ending_of(script, tmp_path)
    assert ended.returncode == -signal.SIGBUS, ended.stderr


def test_a_fault_in_the_file_or_the_target_fails_the_read_and_leaves_no_handler(tmp_path):
    script = """
assert read() and not catches_sigbus()
assert read(length=8 << 20) is None
assert read(targets=[(doomed, 0, 0)]) is None
assert read() and not catches_sigbus() and not is_mapped()
"""
    ended = ending_of(script, tmp_path)
    assert ended.returncode == 0, ended.stderr


def test_a_child_that_is_forked_during_a_read_keeps_no_mapping_and_can_read(tmp_path):
    script = """
def fork():
    if not os.fork():
        os._exit(0 if not is_mapped() and read() and read(length=8 << 20) is None else 1)
    assert os.wait()[1] == 0

during_a_read(fork)
"""
    ended = ending_of(script, tmp_path)
    assert ended.returncode == 0, ended.stderr
