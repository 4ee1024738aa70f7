"""GET requests to one web server, through urllib3, with failures as OSError.

A URL's user, password and query may be secrets, and so may the caller's headers. They go only to the server that was
named, and into no message. That is why redirects are followed here: urllib3 would pass most headers on to any host.
"""

import errno
import http.client
import os
import re
import ssl
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from zckpt.errors import UsageError
from zckpt.format.names import MANIFEST
from zckpt.storage.remote.retries import Fault, Health, Retries
from zckpt.threads import thread_count
from zckpt.version import __version__

T = TypeVar("T")

_CONNECT_SECONDS = 15.0
_SILENCE_SECONDS = 60.0
_MOST_REDIRECTS = 10
_MOST_REMEMBERED_REDIRECTS = 1024
# An unwanted body up to this size is read, so that its connection can be used again.
_DRAINED_BYTES = 16 << 10
_DEFAULT_PORTS = {"http": 80, "https": 443}
# What may stand in a path or a query as it is. With "%", escapes that are already there stay.
_URL_CHARACTERS = "%/?:@!$&'()*+,;=~"
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")
_ACCESS_REMEDY = "Check the URL, and give any credentials in it or as `http_headers` in storage_options"


class Address(NamedTuple):
    """A URL, taken apart. Its path is percent-encoded, and has no slash at either end."""

    origin: str
    path: str
    query: str
    #: As `user:password`, or empty.
    login: str

    @staticmethod
    def parse(url: str) -> "Address":
        """Raises UsageError, which does not repeat the URL."""
        try:
            parts = urlsplit(url)
            if _origin_of(url) is not None:
                return Address(
                    origin=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
                    path=quote(parts.path, _URL_CHARACTERS).strip("/"),
                    query=quote(parts.query, _URL_CHARACTERS),
                    login=_login_of(url),
                )
        except ValueError:
            pass
        raise UsageError(
            "The HTTP URL has no usable host, port or path. Write it as https://host/path, and percent-encode any "
            "'/', '?' or '#' in a password."
        )


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int


def _origin_of(url: str) -> _Origin | None:
    """None for what is no URL of a web server."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            return None
        return _Origin(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme])
    except ValueError:
        return None


def _login_of(url: str) -> str:
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return ""
    return f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"


def _may_get_credentials(named: _Origin, target: _Origin) -> bool:
    """The server that was named may, also when it sends a client on from http to https."""
    is_upgrade = named == ("http", target.host, 80) and target == ("https", named.host, 443)
    return target == named or is_upgrade


def checked_headers(headers: object) -> dict[str, str]:
    """Raises UsageError for what cannot be sent. The error of `http.client` would show the value."""
    if not isinstance(headers, Mapping):
        raise UsageError(f"http_headers is a {type(headers).__name__}. Pass a dict of strings.")
    for name, value in headers.items():
        is_text = isinstance(name, str) and isinstance(value, str)
        if not (is_text and _HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise UsageError(
                "An HTTP header or token is no string of printable ASCII. Check it for a line break at its end."
            )
    return {name.lower(): value for name, value in headers.items()}


class RequestError(OSError):
    """A request has failed. `fault` says whether another try may succeed."""

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault


class Client:
    """Threads may share it. A forked child makes connections of its own."""

    def __init__(self, address: Address, headers: Callable[[], object], access_remedy: str = _ACCESS_REMEDY) -> None:
        """`headers` gives those for the named server alone. It is asked for each request, since a token may change."""
        self.address = address
        self._headers = headers
        self._access_remedy = access_remedy
        self._health = Health(address.origin)
        self._pools: dict[tuple[int, _Origin], urllib3.PoolManager] = {}
        #: Where a file was last found. A hub limits the requests to itself far more than those to its CDN.
        self._redirects: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.address, self._headers, self._access_remedy)

    def get(self, path: str, span: tuple[int, int] | None, take: Callable[[BaseHTTPResponse], T]) -> T:
        """Ask for a file, or for its bytes from a start to a stop, and again after a failure that may pass.

        `take` reads an answer of status 200, 206 or 416.
        """
        retries = Retries(self._health, is_patient=True)
        while True:
            try:
                return self._get_once(path, span, take)
            except RequestError as error:
                failure = error
            except (exceptions.HTTPError, http.client.HTTPException) as error:
                failure = _translated(error)
            if not retries.wait(failure.fault):
                raise failure  # outside the handler, so that no traceback shows the original and its URL

    def _get_once(self, path: str, span: tuple[int, int] | None, take: Callable[[BaseHTTPResponse], T]) -> T:
        response = self._find(path, span)
        try:
            if response.status in (200, 206, 416):
                self._health.note_answer()
                return take(response)
            raise self._refusal(response)
        finally:
            _discard(response)

    def _find(self, path: str, span: tuple[int, int] | None) -> BaseHTTPResponse:
        """The answer at the end of the redirects."""
        remembered = self._redirects.get(path)
        if remembered is not None:
            response = self._send(remembered, span)
            if response.status == 206 or _fault_of(response).is_throttled:
                return response
            _discard(response)  # a signed URL expires
            self._redirects.pop(path, None)

        url = f"{self.address.origin}/{path}?{self.address.query}".removesuffix("?")
        for hops in range(_MOST_REDIRECTS + 1):
            response = self._send(url, span)
            location = response.get_redirect_location()
            if not location:
                if hops and response.status == 206:
                    self._remember(path, url)
                return response
            _discard(response)
            url = _redirected(url, location)
        raise OSError(f"The server redirects more than {_MOST_REDIRECTS} times. Check the URL")

    def _remember(self, path: str, url: str) -> None:
        if len(self._redirects) >= _MOST_REMEMBERED_REDIRECTS:
            self._redirects.clear()
        if not path.endswith(MANIFEST):  # that tells which checkpoint is there now
            self._redirects[path] = url

    def _send(self, url: str, span: tuple[int, int] | None) -> BaseHTTPResponse:
        named, target = _origin_of(self.address.origin), _origin_of(url)
        if named is None or target is None:
            raise OSError("The server redirects to something that is no HTTP URL")
        headers = {"user-agent": f"zckpt/{__version__}"}
        if _may_get_credentials(named, target):
            headers |= _basic_auth("authorization", self.address.login) | checked_headers(self._headers())
        headers["accept-encoding"] = "identity"
        if span is not None:
            headers["range"] = f"bytes={span[0]}-{span[1] - 1}"
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=_SILENCE_SECONDS)
        return self._pool(target).request(
            "GET", url, headers=headers, timeout=timeout, redirect=False, retries=False, preload_content=False
        )

    def _pool(self, target: _Origin) -> urllib3.PoolManager:
        key = os.getpid(), target
        if key not in self._pools:
            self._pools.setdefault(key, _new_pool(target))
        return self._pools[key]

    def _refusal(self, response: BaseHTTPResponse) -> OSError:
        """The server's own words are left out, since they may repeat the request."""
        status = response.status
        text = f"The server answered {status} {http.client.responses.get(status, '')}".rstrip()
        if status in (404, 410):
            self._health.note_answer()
            return FileNotFoundError(errno.ENOENT, text)
        if status in (401, 403):
            return PermissionError(errno.EACCES, f"{text}. {self._access_remedy}")
        fault = _fault_of(response)
        if fault.retry_after:
            text += f", and asked for a pause of {fault.retry_after:g} s"
        if fault.is_throttled:
            text += ". Try later, or send it fewer requests at once with a lower ZCKPT_THREADS"
        return RequestError(text, fault)


def _redirected(url: str, location: str) -> str:
    try:
        target = urljoin(url, location)
    except ValueError:
        raise OSError("The server redirects to something that is no URL") from None
    if url.lower().startswith("https:") and target.lower().startswith("http:"):
        raise OSError("The server redirects from https to http, where the files could be replaced on the way")
    return target


def _new_pool(target: _Origin) -> urllib3.PoolManager:
    """Connections to one server, through the proxy that the environment names for it."""
    # Threads may start threads, and a pool that is too small logs a warning for each connection that it drops.
    size = thread_count(remote=True) ** 2
    proxy = urllib.request.getproxies().get(target.scheme)
    if not proxy or urllib.request.proxy_bypass(f"{target.host}:{target.port}"):
        return urllib3.PoolManager(maxsize=size)
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if _origin_of(proxy) is None:
        raise OSError(f"{target.scheme}_proxy in the environment is not the URL of an HTTP proxy")
    return urllib3.ProxyManager(proxy, proxy_headers=_basic_auth("proxy-authorization", _login_of(proxy)), maxsize=size)


def _basic_auth(header: str, login: str) -> dict[str, str]:
    if not login:
        return {}
    return {header: urllib3.make_headers(basic_auth=login.encode().decode("latin-1"))["authorization"]}


def _discard(response: BaseHTTPResponse) -> None:
    """Give the connection back. It is closed if much of the body is unread."""
    if response.length_remaining is not None and response.length_remaining <= _DRAINED_BYTES:
        response.drain_conn()
    response.close()
    response.release_conn()


def _fault_of(response: BaseHTTPResponse) -> Fault:
    if response.status not in (429, 503):
        return Fault(is_broken=response.status in (408, 500, 502, 504))
    try:
        pause = urllib3.Retry().get_retry_after(response)
    except (exceptions.InvalidHeader, ValueError):
        pause = None
    return Fault(is_throttled=True, retry_after=pause or 0.0)


def _translated(error: Exception) -> RequestError:
    """In words of our own and of the system's, since urllib3's may hold a URL."""
    if isinstance(error, exceptions.ProxyError):
        return RequestError("The proxy that the environment names failed or refused", Fault(is_failing=True))
    if isinstance(error, exceptions.NewConnectionError):
        cause = getattr(error.__cause__, "strerror", None)
        return RequestError(f"There is no connection to the server ({cause})", Fault(is_failing=True))
    if isinstance(error, exceptions.TimeoutError):
        return RequestError("The server did not answer in time", Fault(is_broken=True, is_timeout=True))
    if isinstance(error, exceptions.SSLError):
        cause = error.args[0]
        if isinstance(cause, ssl.SSLCertVerificationError):
            text = f"The server's certificate is not trusted ({cause.verify_message}). To trust it, set SSL_CERT_FILE"
            return RequestError(text, Fault())
        return RequestError(f"TLS failed ({getattr(cause, 'reason', None)})", Fault(is_failing=True))
    if isinstance(error, exceptions.DecodeError):
        return RequestError("The answer is not compressed as its Content-Encoding says", Fault())
    if isinstance(error, exceptions.LocationValueError | http.client.InvalidURL):
        return RequestError("The URL, or the one that the server redirects to, is malformed", Fault())
    return RequestError("The server broke off its answer, or does not speak HTTP", Fault(is_broken=True))
