"""What the engine needs of a connection between ranks. `zckpt.torch` has one over gloo."""

import math
from typing import Protocol

from zckpt.errors import CheckpointError


class InFlight(Protocol):
    """A transfer that has been started."""

    def wait(self) -> None:
        """Return once its memory may be used again."""


class Communicator(Protocol):
    """Moves bytes between ranks. A rank that is dead or late makes any call raise a CheckpointError that names it.

    Any thread may use it, but only one at a time.
    """

    rank: int
    size: int
    #: How many seconds this rank waits for another.
    timeout: float

    @property
    def channel(self) -> object:
        """The same object for all communicators that share their connections, and so must take turns."""
        return None

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        """Every rank's bytes on rank 0; nothing on the others."""

    def broadcast(self, data: bytes, phase: str) -> bytes:
        """Rank 0's bytes."""

    def send(self, data: memoryview, peer: int) -> InFlight:
        """Start to send. Transfers between two ranks arrive in the order in which they were started."""

    def receive(self, into: memoryview, peer: int) -> InFlight:
        """Start to receive exactly as many bytes as `into` holds."""

    def abandon(self) -> None:
        """Leave in the middle of a protocol, so that the others fail now instead of at the timeout."""


class Solo(Communicator):
    """The communicator of a process that is the only rank."""

    rank = 0
    size = 1
    timeout = math.inf

    def gather(self, data: bytes, phase: str) -> list[bytes]:
        """Just these bytes."""
        return [data]

    def broadcast(self, data: bytes, phase: str) -> bytes:
        """The same bytes."""
        return data

    def send(self, data: memoryview, peer: int) -> InFlight:
        """Always an error."""
        raise CheckpointError(f"There is no rank {peer} to send to.")

    def receive(self, into: memoryview, peer: int) -> InFlight:
        """Always an error."""
        raise CheckpointError(f"There is no rank {peer} to receive from.")

    def abandon(self) -> None:
        """There is nobody to tell."""
