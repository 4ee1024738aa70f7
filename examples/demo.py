"""A tour of zckpt: train on 4 ranks, resume on 3, and read a weight without torch."""

import argparse
import logging
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import torch.distributed as dist
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

TRAIN = os.path.relpath(Path(__file__).with_name("train.py"))
REFUSED = 2  # train.py's exit status

READ = """\
import sys; sys.modules["torch"] = None  # from here on, importing torch fails
import zckpt
ckpt = zckpt.open({path!r})
weight = ckpt["model/embed.weight"]
print(len(ckpt), "tensors from", ckpt.world_size, "ranks at step", ckpt.step)
print(weight.dtype, weight.shape, weight[ord("z"), :4])
"""


def torchrun(ranks, *arguments):
    """Run torchrun on the loopback interface alone, and return the exit status of the first rank to fail, or 0."""
    print(f"$ torchrun --nproc-per-node {ranks}", *arguments, flush=True)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # A store that torchrun opens listens on every interface. It shares one that this process has opened already.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    options = [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", "--master-addr=127.0.0.1"]
    try:
        run.main([*options, f"--master-port={store.port}", *map(str, arguments)])
    except ChildFailedError as error:
        return error.get_first_failure()[1].exitcode
    return 0


def heading(text):
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


def expect(status, wanted):
    if status != wanted:
        sys.exit(f"The demo failed: that should have ended with status {wanted}, and ended with {status}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=75, help="how many to train on 4 ranks, and again on 3")
    steps = parser.parse_args().steps
    directory = "checkpoints/demo"
    shutil.rmtree(directory, ignore_errors=True)
    train = [TRAIN, "--directory", directory, "--steps"]

    heading("1. Train a small GPT under FSDP2 on 4 ranks. Each rank writes its own chunks.")
    expect(torchrun(4, *train, steps), 0)

    heading("2. Resume on 3 ranks. Another world size is refused unless you ask for it.")
    expect(torchrun(3, *train, 2 * steps), REFUSED)

    heading("3. Ask for it. Each rank reads the blocks it needs, and the loss carries on.")
    expect(torchrun(3, *train, 2 * steps, "--reshard"), 0)

    heading("4. Read a weight, verified, in a process that cannot import torch.")
    path = f"{directory}/step_{2 * steps:08}"
    code = READ.format(path=path)
    print(textwrap.indent(code, ">>> "), end="", flush=True)
    expect(subprocess.run([sys.executable, "-c", code]).returncode, 0)

    heading("Next")
    print(f"Copy {TRAIN}, or look inside the checkpoint:")
    print(f"$ {os.path.relpath(Path(sys.executable).with_name('zckpt'))} info {path}")


if __name__ == "__main__":
    main()
