"""A real MinIO server on loopback, and a proxy in front of it that counts requests and injects faults.

The binary is the one that ZCKPT_MINIO names, or `minio` on the PATH. `running_minio` is a plain context manager; the
fixtures `minio`, `s3` and `proxy` are for tests.
"""

import contextlib
import datetime
import hashlib
import hmac
import http.client
import importlib.util
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

import pytest

HOST = "127.0.0.1"
ACCESS_KEY, SECRET_KEY, REGION = "testkey", "testsecret", "us-east-1"
BUCKET = "checkpoints"
#: S3's code for each fault of the proxy that begins with a status.
REFUSALS = {
    "301": "PermanentRedirect",
    "400-expired": "ExpiredToken",
    "400-timeout": "RequestTimeout",
    "403": "AccessDenied",
    "409": "ConditionalRequestConflict",
    "429": "TooManyRequests",
    "500": "InternalError",
    "501": "NotImplemented",
    "503": "SlowDown",
}


class MinioMissingError(RuntimeError):
    pass


@dataclass(frozen=True)
class Endpoint:
    """Where a client connects. It can be pickled, so ranks may use it."""

    port: int

    @property
    def endpoint(self):
        return f"http://{HOST}:{self.port}"

    @property
    def options(self):
        """For `storage_options`."""
        pause = datetime.timedelta(milliseconds=2)
        return {
            "endpoint": self.endpoint,
            "region": REGION,
            "access_key_id": ACCESS_KEY,
            "secret_access_key": SECRET_KEY,
            "retry_config": {
                "backoff": {"init_backoff": pause, "max_backoff": 5 * pause, "base": 2},
                "max_retries": 6,
                "retry_timeout": datetime.timedelta(minutes=1),
            },
        }

    @property
    def default_options(self):
        """The same, but with the retries that users get."""
        return {name: value for name, value in self.options.items() if name != "retry_config"}

    @property
    def environment(self):
        """The same, as environment variables."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def new_url(self):
        """A prefix that nothing has used."""
        return f"s3://{BUCKET}/{secrets.token_hex(6)}"

    def request(self, method, target, body=b""):
        """One signed request, made without the code under test. Returns the status and the body."""
        headers = _signed(method, target, {"host": f"{HOST}:{self.port}"}, body)
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request(method, target, body, headers)
            answer = connection.getresponse()
            return answer.status, answer.read()

    def _object(self, method, url, body=b""):
        status, data = self.request(method, quote(url.removeprefix("s3:/")), body)
        assert status < 300, f"{method} {url}: {status} {data}"
        return data

    def get(self, url):
        return self._object("GET", url)

    def put(self, url, data):
        self._object("PUT", url, data)

    def delete(self, url):
        self._object("DELETE", url)

    def names(self, url):
        """The objects below a prefix, named from it."""
        bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
        query = f"list-type=2&encoding-type=url&prefix={quote(prefix, safe='')}"
        status, data = self.request("GET", f"/{bucket}?{query}")
        assert status == 200, data
        assert b"<IsTruncated>false" in data
        keys = re.findall("<Key>(.*?)</Key>", data.decode())
        return sorted(unquote(key.replace("+", " ")).removeprefix(prefix) for key in keys)


def _signed(method, target, headers, body):
    """The headers, whose names are in lower case, with an AWS Signature Version 4."""
    now = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%SZ")
    covered = {name: value for name, value in headers.items() if name == "host" or name.startswith("x-amz-")}
    covered |= {"x-amz-content-sha256": hashlib.sha256(body).hexdigest(), "x-amz-date": now}
    path, _, query = target.partition("?")
    pairs = sorted((quote(key, safe=""), quote(value, safe="")) for key, value in parse_qsl(query, True))
    names = ";".join(sorted(covered))
    lines = [method, path, "&".join(map("=".join, pairs)), *(f"{name}:{covered[name]}" for name in sorted(covered))]
    digest = hashlib.sha256("\n".join([*lines, "", names, covered["x-amz-content-sha256"]]).encode()).hexdigest()
    scope = f"{now[:8]}/{REGION}/s3/aws4_request"
    key = f"AWS4{SECRET_KEY}".encode()
    for text in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
        key = hmac.digest(key, text.encode(), "sha256")
    signature = f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return headers | covered | {"authorization": signature}


@contextlib.contextmanager
def running_minio(folder=None):
    """Gives the Endpoint of a server with one empty bucket. Its data lies in a temporary folder inside `folder`."""
    if not (binary := shutil.which(os.environ.get("ZCKPT_MINIO") or "minio")):
        raise MinioMissingError("MinIO was not found: put `minio` on the PATH, or set ZCKPT_MINIO to the binary")
    with tempfile.TemporaryDirectory(prefix="zckpt-minio-", dir=folder) as home:
        with socket.create_server((HOST, 0)) as probe:
            server = Endpoint(probe.getsockname()[1])
        environment = {
            "HOME": home,
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        address, log = f"{HOST}:{server.port}", Path(home, "log")
        command = [binary, "server", f"{home}/data", "--address", address, "--certs-dir", f"{home}/certs", "--quiet"]
        with log.open("wb") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 120
            while not _has_bucket(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"MinIO did not start: {log.read_text()}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
            process.wait()


def _has_bucket(server):
    try:
        return server.request("PUT", f"/{BUCKET}")[0] in (200, 409)
    except OSError:
        return False


@dataclass
class Request:
    method: str
    #: With the bucket, unescaped, and without the query.
    path: str
    query: str
    #: Their names are in lower case.
    headers: dict
    #: Bytes of the request's body, and of the answer's.
    sent: int
    received: int = 0
    fault: str | None = None


class Proxy:
    """Forwards to a server. `rule` sees each request first, may block or do other work, and returns None or a fault:

    "503" and so on answer as REFUSALS says, without forwarding
    "500-after"     forward, then answer 500
    "drop"          hang up without forwarding          "drop-after"  forward, then hang up
    "cut"           hang up in the middle of the answer's body
    "strip"         forward without If-Match and If-None-Match, like a store that ignores them
    """

    def __init__(self, upstream):
        self.upstream = upstream
        self.rule: Callable[[Request], str | None] = lambda request: None
        self.requests: list[Request] = []
        #: Set when the proxy stops, for a rule that holds requests until then.
        self.closed = threading.Event()
        self._server = _Server((HOST, 0), _Handler)
        self._server.proxy = self
        self.address = Endpoint(self._server.server_port)
        self.options = self.address.options

    def inject(self, fault, method, path="", *, times=1):
        """Add a rule for the next `times` requests of this method whose path and query match. `fault` may be a
        function of no arguments, which is called instead."""
        earlier, left = self.rule, [None] * times

        def rule(request):
            if request.method == method and re.search(path, f"{request.path}?{request.query}".rstrip("?")):
                try:
                    left.pop()
                except IndexError:
                    return earlier(request)
                return fault() if callable(fault) else fault
            return earlier(request)

        self.rule = rule

    def seen(self, method, path=""):
        return [one for one in self.requests if one.method == method and re.search(path, one.path)]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        self.socket.bind(self.server_address)  # the base class would also look its name up
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self._upstream = http.client.HTTPConnection(HOST, self.server.proxy.upstream.port, timeout=120)
        with contextlib.closing(self._upstream), contextlib.suppress(ConnectionError):
            super().handle()

    def _relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(length := int(headers.get("content-length", 0)))
        if len(body) < length:
            raise ConnectionResetError
        path, _, query = self.path.partition("?")
        request = Request(self.command, unquote(path), query, headers, len(body))
        self.server.proxy.requests.append(request)
        fault = request.fault = self.server.proxy.rule(request)
        if fault == "strip":
            kept = {name: value for name, value in headers.items() if name not in ("if-match", "if-none-match")}
            headers = _signed(self.command, self.path, kept, body)
        if fault not in (*REFUSALS, "drop"):
            self._upstream.request(self.command, self.path, body, headers)
            answer = self._upstream.getresponse()
            status, data = answer.status, answer.read()
            if status >= 300:
                self._upstream.close()  # MinIO may hang up after an error without saying so
            fields = {name.lower(): value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
        if fault in ("drop", "drop-after"):
            raise ConnectionResetError
        if fault in (*REFUSALS, "500-after"):
            code = REFUSALS.get(fault, "InternalError")
            status, fields, data = int(fault[:3]), {}, f"<Error><Code>{code}</Code></Error>".encode()
        self.send_response_only(status)
        for name, value in ({"content-length": str(len(data))} | fields).items():
            self.send_header(name, value)
        self.end_headers()
        data = b"" if self.command == "HEAD" else data[: len(data) // 2] if fault == "cut" else data
        request.received = len(data)
        self.wfile.write(data)
        self.close_connection |= fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


@pytest.fixture(scope="session")
def minio():
    """The Endpoint of the test run's server."""
    with contextlib.ExitStack() as stack:
        try:
            if not importlib.util.find_spec("obstore"):
                raise MinioMissingError("The MinIO tests need obstore: install the `cloud` extra")
            # MinIO syncs every object, and the tests have no use for that wait.
            in_memory = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2 << 30
            server = stack.enter_context(running_minio("/dev/shm" if in_memory else None))
        except MinioMissingError as error:
            (pytest.fail if os.environ.get("ZCKPT_REQUIRE_MINIO") == "1" else pytest.skip)(str(error))
        yield server


@pytest.fixture
def s3(minio, monkeypatch):
    """The server, with none of the caller's own cloud settings in the environment."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return minio


@pytest.fixture
def proxy(s3):
    with Proxy(s3) as running:
        yield running
