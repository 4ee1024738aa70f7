"""A reading in which one rank fetches each block that several need, and sends it to the others.

Blocks travel once, when they are copied. For the check before that, each rank goes over only what it fetches, so its
spool holds just its share of the checkpoint.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence

from zckpt.engine.chunks.fetch import Digest, require_files
from zckpt.engine.chunks.source import ChunkReading
from zckpt.engine.load.sharing.parcels import Parcel
from zckpt.engine.load.sharing.prefetch import Prefetch
from zckpt.engine.ranks.communicator import Communicator
from zckpt.engine.ranks.exchange import Exchange, Hop
from zckpt.engine.saved.state import Reading, Verify
from zckpt.errors import CheckpointError
from zckpt.threads import run_all

log = logging.getLogger("zckpt")

# What a rank's threads fetch ahead, and what they unpack at a time. It holds both, and the exchange's two windows.
_FETCH_BYTES = 32 << 20
_UNPACK_BYTES = 16 << 20


class SharedReading(Reading):
    """`copy` and `fill` are collective. They deal with the parcels first, so that no rank waits for private reads."""

    def __init__(
        self, communicator: Communicator, private: ChunkReading, parcels: Sequence[Parcel], nbytes: int
    ) -> None:
        self._communicator, self._private, self._parcels = communicator, private, parcels
        self._source = private.source
        #: The parcels that this rank fetches.
        self._own = [parcel for parcel in parcels if parcel.route.source is None]
        self.nbytes = nbytes

    def check(self, verify: Verify) -> None:
        def check_parcel(parcel: Parcel) -> None:
            parcel.fetch(self._source, "sha256")

        if verify == "full":
            largest = max((parcel.nbytes for parcel in self._own), default=1)
            run_all(check_parcel, self._own, min(self._source.threads, -(-2 * _FETCH_BYTES // largest)))
        elif not self._source.storage.remote:
            require_files(self._source, [read for parcel in self._own for read in parcel.reads()])
        self._private.check(verify)

    def copy(self) -> None:
        self._exchange("xxh3")
        self._private.copy()

    def fill(self, verify: Verify = "full") -> None:
        self._exchange("sha256" if verify == "full" else "xxh3")
        self._private.fill(verify)

    def _exchange(self, digest: Digest) -> None:
        source = self._source
        hops = [Hop(parcel.nbytes, *parcel.route) for parcel in self._parcels]
        own = Prefetch(self._own, lambda one: one.fetch(source, digest), window=_FETCH_BYTES, threads=source.threads)
        exchange = Exchange(self._communicator, hops, lambda _: own.take())
        arrivals = (data for _, data in exchange)
        try:
            with own:
                for batch in _batches(self._parcels):
                    self._unpack([(parcel, next(arrivals)) for parcel in batch], digest)
                for _ in arrivals:  # the last sends
                    pass
        except Exception:  # but not Ctrl-C, after which this rank leaves at once
            exchange.abort()
            raise

    def _unpack(self, batch: list[tuple[Parcel, memoryview]], digest: Digest) -> None:
        """What has not arrived intact is read from storage after all.

        Either it was damaged on the way, and the load can go on, or its sender has failed. If that was for damage to
        the checkpoint, this rank then finds the same, and does not blame a file that is sound.
        """

        def is_unpacked(arrival: tuple[Parcel, memoryview]) -> bool:
            parcel, data = arrival
            try:
                parcel.unpack(self._source, data)
            except CheckpointError:
                return False
            return True

        outcomes = run_all(is_unpacked, batch, self._source.threads)
        spoilt = [parcel for (parcel, _), is_done in zip(batch, outcomes, strict=True) if not is_done]
        if spoilt:
            self._source.fetch([read for parcel in spoilt for read in parcel.reads()], digest, copy=True)
            log.warning(
                "Rank %d read some blocks of %s itself, since they did not come intact from rank %s.",
                self._communicator.rank,
                self._source.url,
                spoilt[0].route.source,
            )


def _batches(parcels: Iterable[Parcel]) -> Iterator[list[Parcel]]:
    batch = []
    nbytes = 0
    for parcel in parcels:
        batch.append(parcel)
        nbytes += parcel.inflated_bytes
        if nbytes >= _UNPACK_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch
