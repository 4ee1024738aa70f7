"""zckpt's own gloo group beside the job's, so that checkpoints never interleave with training's collectives.

Before each exchange a rank notes its number in the job's store. When gloo fails, which says little about why, those
notes tell who never arrived.
"""

import contextlib
import struct
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zckpt.engine.team import Transfer, rank_names
from zckpt.errors import CheckpointError
from zckpt.torch import internals

# Most messages fit the first frame; a longer one is followed by the rest.
_FRAME = 1024
_LENGTH = struct.Struct("<Q")
_GRACE_SECONDS = 2.0
_FIRST, _REST, _SLIVER = range(3)


class _Channel:
    """The connections of one group for one purpose. After a failure they are made anew, as a new generation."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self.store = dist.PrefixStore(f"zckpt/{name}", internals.group_store(group))
        self.generation = b""
        self.exchanges = 0
        self.gloo: Any = None
        self.works: list[Any] = []


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, _Channel]] = weakref.WeakKeyDictionary()


class GlooCommunicator:
    """For one call. It connects on first use."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta, channel: str) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._timeout = timeout
        channels = _channels.setdefault(group, {})
        if channel not in channels:
            channels[channel] = _Channel(group, channel)
        self._channel = channels[channel]
        self._is_connected = False
        self._failure: CheckpointError | None = None

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        with self._exchange(phase, is_new=True):
            if self.rank:
                first, rest = _frames(data)
                self._wait(
                    [self._post("send", frame, 0, tag) for frame, tag in ((first, _FIRST), (rest, _REST)) if len(frame)]
                )
                return []
            peers = range(1, self.size)
            firsts = [bytearray(_FRAME) for _ in peers]
            self._wait([self._post("recv", frame, peer, _FIRST) for peer, frame in zip(peers, firsts, strict=True)])
            rests = [_room_for_rest(frame) for frame in firsts]
            self._wait(
                [self._post("recv", frame, peer, _REST) for peer, frame in zip(peers, rests, strict=True) if frame]
            )
            return [data, *map(_joined, firsts, rests)]

    def broadcast(self, data: bytes, phase: str) -> bytes:
        with self._exchange(phase):
            first, rest = _frames(data)
            self._broadcast(first)
            if rest := (_room_for_rest(first) if self.rank else rest):
                self._broadcast(rest)
            return _joined(first, rest)

    def send(self, data: memoryview, peer: int) -> Transfer:
        return self._transfer("send", data, peer)

    def receive(self, into: memoryview, peer: int) -> Transfer:
        return self._transfer("recv", into, peer)

    def _transfer(self, verb: str, memory: memoryview, peer: int) -> Transfer:
        phase = f"exchange slivers with rank {peer}"
        with self._exchange(phase):
            work = self._post(verb, memory, peer, _SLIVER)

        def wait() -> None:
            with self._exchange(phase, suspect=peer):
                self._wait([work])

        return _Transfer(wait)

    def _post(self, verb: str, memory: bytearray | memoryview, peer: int, tag: int) -> "_Work":
        work = _Work(getattr(self._channel.gloo, verb)([torch.frombuffer(memory, dtype=torch.uint8)], peer, tag))
        self._channel.works.append(work)
        return work

    def _broadcast(self, memory: bytearray) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        self._channel.gloo.broadcast([torch.frombuffer(memory, dtype=torch.uint8)], options).wait()

    def _wait(self, works: list["_Work"]) -> None:
        deadline = time.monotonic() + self._timeout.total_seconds()
        for work in works:
            work.handle.wait(timedelta(seconds=max(0.01, deadline - time.monotonic())))
            work.handle = None
        self._channel.works = [work for work in self._channel.works if work.handle is not None]

    @contextlib.contextmanager
    def _exchange(self, phase: str, *, is_new: bool = False, suspect: int | None = None) -> Iterator[None]:
        if self._failure:
            raise self._failure
        channel = self._channel
        try:
            if not self._is_connected:
                generation = channel.store.compare_set("generation", "", "0")
                if generation != channel.generation or channel.gloo is None:
                    self._disconnect()
                    channel.generation, channel.exchanges = generation, 0
            if is_new:
                channel.exchanges += 1
                self._note("waiting")
            if channel.gloo is None:
                store = dist.PrefixStore(f"gloo/{channel.generation.decode()}", channel.store)
                channel.gloo = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
            self._is_connected = True
            yield
        except RuntimeError as error:
            cause = " ".join(str(error).partition("\n")[0].split())[:200]
            error.__traceback__ = None  # its frames hold on to the connections
        else:
            return
        self._failure = CheckpointError(f"{self._roll_call(phase, suspect)} (gloo: {cause})")
        raise self._failure from None

    def _note(self, status: str) -> None:
        self._channel.store.set(self._key(self.rank), f"{self._channel.exchanges} {status}")

    def _key(self, rank: int) -> str:
        return f"{self._channel.generation.decode()}/rank/{rank}"

    def _disconnect(self) -> None:
        """Closing the sockets is what tells the other ranks, and open transfers keep them open."""
        for work in self._channel.works:
            work.handle = None
        self._channel.works, self._channel.gloo = [], None

    def _leave(self, status: str) -> None:
        self._disconnect()
        generation = self._channel.generation.decode() or "0"
        self._note(status)
        self._channel.store.compare_set("generation", generation, str(int(generation) + 1))

    def abandon(self) -> None:
        self._failure = self._failure or CheckpointError("This call was interrupted.")
        with contextlib.suppress(RuntimeError):
            self._leave("interrupted")

    def _roll_call(self, phase: str, suspect: int | None) -> str:
        seconds = self._timeout.total_seconds()
        try:
            self._leave("failed")
            deadline = time.monotonic() + _GRACE_SECONDS
            while True:
                notes = self._notes()
                silent = [rank for rank, (_, status) in notes.items() if status != "failed"]
                if not silent or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        except RuntimeError:
            return f"Lost rank 0, or the launcher's store, during '{phase}'. Restart the job."
        late = [rank for rank in silent if notes[rank][0] < self._channel.exchanges or notes[rank][1] == "interrupted"]
        # With nobody silent, all have given up by now, and those that are behind came too late.
        behind = [rank for rank, (count, _) in notes.items() if count < max(one for one, _ in notes.values())]
        culprits = [suspect] if suspect in silent else late or silent or behind
        return (
            f"{rank_names(rank for rank in culprits if rank is not None) or 'A rank'} died, or did not get through "
            f"'{phase}' within {seconds:g} s. Check that every rank is alive and makes the same zckpt calls; if "
            "storage is just slow, pass a longer timeout."
        )

    def _notes(self) -> dict[int, tuple[int, str]]:
        store, keys = self._channel.store, [self._key(rank) for rank in range(self.size)]
        present = keys if store.check(keys) else [key for key in keys if store.check([key])]
        found = dict(zip(present, store.multi_get(present), strict=True))
        notes = [found.get(key, b"0 absent").decode().split() for key in keys]
        return {rank: (int(count), status) for rank, (count, status) in enumerate(notes)}


class _Work:
    """The one reference to a gloo transfer, so that it can be dropped."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class _Transfer:
    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait

    def wait(self) -> None:
        self._wait()


def _frames(data: bytes) -> tuple[bytearray, bytearray]:
    message = bytearray(_LENGTH.pack(len(data))) + data
    return message[:_FRAME].ljust(_FRAME, b"\0"), message[_FRAME:]


def _room_for_rest(first: bytearray) -> bytearray:
    return bytearray(max(0, _LENGTH.unpack_from(first)[0] + _LENGTH.size - _FRAME))


def _joined(first: bytearray, rest: bytearray) -> bytes:
    return bytes(first[_LENGTH.size : _LENGTH.size + _LENGTH.unpack_from(first)[0]] + rest)
