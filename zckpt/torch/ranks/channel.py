"""The connections of one group for one purpose. They last from call to call, and are made anew after a failure."""

import contextlib
import ctypes
import os
import weakref

import torch.distributed as dist
import xxhash

from zckpt import threads
from zckpt.torch import internals
from zckpt.torch.ranks import network
from zckpt.torch.ranks.edges import Edges
from zckpt.torch.ranks.errors import LateError, UnreachableError
from zckpt.torch.ranks.roster import Address, Roster


class Channel:
    """A roster, and the connections of its current session."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.roster = Roster(store, rank, size)
        self.edges: Edges | None = None
        self._store_hosts = _hosts_of(store)

    def connect(self, deadline: float) -> Edges | None:
        """Meet the other ranks, and listen for them. None if some did not come in time."""
        machine = network.machine_name()
        cores = f"{machine} {xxhash.xxh3_64_hexdigest(str(threads.own_cores()).encode())}"
        stack = network.stack_name()
        session = self.roster.start_session([machine, cores, stack], self._landmark(), deadline)
        if session is None:
            return None
        threads.note_neighbours(on_machine=self.roster.ranks_in(machine), on_cores=self.roster.ranks_in(cores))
        landmarks = [*self._store_hosts, *filter(None, [self.roster.landmark()])]
        host = network.choose_address(landmarks, is_only_host=self.roster.ranks_in(stack) == self.size)
        self.edges = Edges(session, self.rank, host, self.roster.last_delay)
        self.roster.publish(Address(host, stack))
        return self.edges

    def host_of(self, peer: int, deadline: float) -> str:
        """The address of a rank, unless it is plain that it does not lead there."""
        address = self.roster.address_of(peer, deadline)
        if address is None:
            raise LateError
        if network.is_loopback(address.host) and address.stack != network.stack_name():
            raise UnreachableError(peer, address.host, "that is a loopback address, on another host")
        return address.host

    def disconnect(self) -> None:
        """Leave a session that has failed."""
        edges, self.edges = self.edges, None
        if edges:
            edges.close()

    def _landmark(self) -> str | None:
        """The store's own host may know it only as loopback, and then needs another rank's address to find a route."""
        with contextlib.suppress(OSError):  # it is raised again once all ranks are there to hear of it
            address = network.choose_address(self._store_hosts, is_only_host=False)
            if not network.is_loopback(address):
                return address
        return None


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Channel]] = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup, name: str) -> Channel:
    """The group's channel of this name. Only its store is used, so the group may have any backend."""
    channels = _channels.setdefault(group, {})
    if name not in channels:
        store = dist.PrefixStore(f"zckpt/{name}", internals.group_store(group))
        channels[name] = Channel(store, group.rank(), group.size())
    return channels[name]


def _keep_parents_connections() -> None:
    """A forked child must never free them, even at its exit: gloo would wait for threads that only the parent has."""
    for channels in _channels.values():
        for channel in channels.values():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_parents_connections)


def _hosts_of(store: dist.Store) -> list[str]:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")
    return [host] if host else []
