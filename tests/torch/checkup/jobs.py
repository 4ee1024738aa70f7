"""The doctor on several ranks, forked from a server that has torch. As torchrun does, the test serves their store."""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from tests.cli.doctor.runs import Run, environment, program, words
from tests.support.ranks import CONTEXT

#: Ranks get three times as long to come, which is enough on a busy machine.
SHORT = ("--timeout", 4)


def _rank(code, arguments, variables, output):
    os.environ.clear()
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(f"{output}.{stream}", os.O_WRONLY | os.O_CREAT), stream)
    sys.argv[1:] = arguments
    exec(code, {})


@contextlib.contextmanager
def _store_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
    yield port
    del store


def job(size, path, *flags, fault="", ranks=None, **variables):
    """The Run of each rank. Only those in `ranks` are started, if that is given."""
    with _store_on_loopback() as port, tempfile.TemporaryDirectory() as folder:
        common = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        common |= {"TORCHELASTIC_USE_AGENT_STORE": True, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""} | variables
        arguments = words(path, "--json", *flags)
        processes = {}
        try:
            for place, rank in enumerate(range(size) if ranks is None else ranks):
                own, output = environment(RANK=rank, LOCAL_RANK=rank, **common), f"{folder}/{place}"
                processes[output] = CONTEXT.Process(target=_rank, args=(program(fault), arguments, own, output))
                processes[output].start()
            for process in processes.values():
                process.join(200)
            return [
                Run(process.exitcode, Path(f"{output}.1").read_text(), Path(f"{output}.2").read_text())
                for output, process in processes.items()
            ]
        finally:
            for process in processes.values():
                if process.pid:
                    process.kill()
                    process.join()
