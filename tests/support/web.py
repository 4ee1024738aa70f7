"""A web server on loopback for the files of a folder. It counts what it sends, and a test can make it misbehave."""

import contextlib
import re
import socketserver
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit


@dataclass
class Answer:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    #: The connection is closed after this many bytes of the body.
    cut: int | None = None


@dataclass
class Request:
    path: str
    query: str
    #: With names in lower case.
    headers: dict
    sent: int = 0


def answer_with(data, request, headers=None):
    """As RFC 9110 has it for one range."""
    headers = {"Content-Type": "application/octet-stream"} | (headers or {})
    asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
    if asked is None:
        return Answer(200, headers, data)
    first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
    if first >= len(data):
        return Answer(416, {"Content-Range": f"bytes */{len(data)}"})
    return Answer(206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1])


class WebServer(socketserver.ThreadingTCPServer):
    """Use it in a `with` block. `rule` takes a request and gives its answer; by default it is `plain`."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.rule = folder, [], self.plain
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def plain(self, request, path=None):
        file = self.folder / (path or request.path).lstrip("/")
        if not file.is_file():
            return Answer(404)
        return answer_with(file.read_bytes(), request, {"ETag": f'"{file.stat().st_mtime_ns}"'})

    def sent(self, part=""):
        """The bytes of the bodies so far, for the paths that have `part` in them."""
        return sum(request.sent for request in self.requests if part in request.path)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # a client may leave an answer unread
            super().handle()

    def do_GET(self):
        target = urlsplit(self.path)
        request = Request(unquote(target.path), target.query, {k.lower(): v for k, v in self.headers.items()})
        self.server.requests.append(request)
        answer = self.server.rule(request)
        self.send_response_only(answer.status)
        for name, value in ({"Content-Length": len(answer.body)} | answer.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.close_connection = answer.cut is not None
        if self.command == "GET":
            request.sent = len(answer.body[: answer.cut])
            self.wfile.write(answer.body[: answer.cut])

    do_HEAD = do_GET
