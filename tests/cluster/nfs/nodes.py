"""Two nodes of a cluster: mounts of one NFS export that share no cache. Only for use inside the guest."""

import contextlib
import multiprocessing
import os
import traceback
from datetime import timedelta

import torch.distributed as dist

import zckpt.torch.runtime  # noqa: F401  (once, before the forks)
from tests.cluster.nfs.guest import LIBC, SCRATCH, checked, mount

#: Where a process of `as_ranks` sees its node's mount.
SHARED = SCRATCH / "shared"

_MS_BIND = 0x1000
_MNT_DETACH = 2
_CLONE_NEWNS = 0x20000
# What nfs(5) gives as the longest that a cache lasts by default, from the start, so that no case passes by being slow.
_OPTIONS = "vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1,nosharecache,actimeo=60"


@contextlib.contextmanager
def mounted(name):
    """The export, as a node sees it whose caches are empty."""
    target = SCRATCH / name
    mount("nfs", target, source="127.0.0.1:/", options=_OPTIONS.encode())
    try:
        yield target
    finally:
        checked(LIBC.umount2(os.fsencode(target), _MNT_DETACH), "umount")


def as_ranks(folders, function, store):
    """Run `function(rank)` on ranks of one gloo group. Each sees one of these folders as SHARED."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(rank, folders, function, store)) for rank in range(len(folders))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * len(ranks)


def _rank(rank, folders, function, store):
    try:
        checked(LIBC.unshare(_CLONE_NEWNS), "unshare")
        mount("none", SHARED, source=folders[rank], flags=_MS_BIND)
        timeout = timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{store}", timeout, len(folders), rank)
        function(rank)
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
