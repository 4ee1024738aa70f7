"""A network link in front of a server on loopback. It counts the bytes that pass, and may slow them."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

_HOST = "127.0.0.1"
_PACKET_BYTES = 256 << 10
# Time that a late thread has lost is made up for, up to this much. Otherwise a fast link would fall short of its rate.
_BURST_SECONDS = 0.01


class _Direction:
    """One way of a link."""

    def __init__(self, rate: float | None) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._free_at = 0.0
        self.nbytes = 0

    def transmit(self, nbytes: int) -> None:
        """Wait until these bytes have been carried, after all that came before them."""
        with self._lock:
            self.nbytes += nbytes
            if self._rate is None:
                return
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + nbytes / self._rate
            delay = self._free_at - now
        time.sleep(max(0, delay))


class Link:
    """All connections to `port` share one link to the server's port, of `rate` bytes per second each way, if given."""

    def __init__(self, server_port: int, rate: float | None = None) -> None:
        self._server_port = server_port
        self._listener = socket.create_server((_HOST, 0), backlog=256)
        self.port: int = self._listener.getsockname()[1]
        self.up, self.down = _Direction(rate), _Direction(rate)

    def __enter__(self) -> "Link":
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection((_HOST, self._server_port)) as server:
            upload = threading.Thread(target=_relay, args=(client, server, self.up.transmit), daemon=True)
            upload.start()
            _relay(server, client, self.down.transmit)
            upload.join()


def _relay(source: socket.socket, sink: socket.socket, before_sending: Callable[[int], None]) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while data := source.recv(_PACKET_BYTES):
            before_sending(len(data))
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
