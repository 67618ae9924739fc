"""HTTP requests over pooled connections: TLS, proxies and redirects."""

import base64
import functools
import http.client
import ssl
import time
import urllib.request
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from arrayfs.core.base import __version__
from arrayfs.core.base.errors import StoreFailed
from arrayfs.core.stores.backend import Attempt, NotApplied, Transient
from arrayfs.core.stores.connections import Connection, as_connection
from arrayfs.core.stores.http_reply import NETWORK_ERRORS, Body, Reply, describe

_IDLE_SECONDS = 15  # Older connections may have been silently dropped by the network.
_REDIRECTS = 10
_URL_MARKS = "%/:?=&@!$'()*+,;~[]"


class HttpClient:
    """Safe for many threads. It honours the usual proxy and certificate variables."""

    def __init__(self) -> None:
        self._idle: defaultdict[tuple[str, str], deque[tuple[Connection, float]]]
        self._idle = defaultdict(deque)
        self._proxies: dict[tuple[str, str], SplitResult | None] = {}

    @contextmanager
    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        attempt: Attempt,
        *,
        follow: bool = True,
        body: Body | None = None,
    ) -> Iterator[Reply]:
        headers = {"User-Agent": f"arrayfs/{__version__}", "Accept-Encoding": "identity", **headers}
        for _ in range(_REDIRECTS):
            with self._exchange(method, url, headers, attempt, body) as reply:
                target = reply.headers.get("Location")
                if not (follow and target and reply.status in (301, 302, 303, 307, 308)):
                    yield reply
                    return
            target = urljoin(url, quote(target, _URL_MARKS, "latin-1"))
            if urlsplit(target)[:2] != urlsplit(url)[:2]:
                headers.pop("Authorization", None)
            url = target
        raise StoreFailed(f"{urlsplit(url).hostname}: more than {_REDIRECTS} redirects")

    def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop()[0].close()

    @contextmanager
    def _exchange(
        self, method: str, url: str, headers: Mapping[str, str], attempt: Attempt, body: Body | None
    ) -> Iterator[Reply]:
        parts = urlsplit(url)
        origin = (parts.scheme, parts.netloc)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        if parts.scheme == "http" and (proxy := self._proxy(parts)):
            target, headers = url, {**headers, **_proxy_login(proxy)}
        connection = self._reuse(origin) or self._connect(parts, attempt)
        reusable = False
        try:
            with attempt.interruptible(connection.hang_up):
                host = parts.netloc.rpartition("@")[2]
                reply = Reply(
                    connection, method, target, {"Host": host, **headers}, url, attempt, body
                )
                try:
                    yield reply
                finally:
                    reusable = reply.finish()
            if attempt.was_cut and reply.length is None:
                raise Transient("the reply was cut off")  # Our hanging up looks like its end.
        finally:
            if reusable and not (attempt.abandoned or attempt.was_cut):
                self._idle[origin].append((connection, time.monotonic()))
            else:
                connection.close()

    def _reuse(self, origin: tuple[str, str]) -> Connection | None:
        with suppress(IndexError):
            while True:
                connection, since = self._idle[origin].pop()
                # Servers drop idle connections, and each such one would use up a retry.
                if time.monotonic() - since < _IDLE_SECONDS and not connection.is_readable():
                    return connection
                connection.close()
        return None

    def _connect(self, url: SplitResult, attempt: Attempt) -> Connection:
        if url.scheme not in ("http", "https") or not url.hostname:
            raise StoreFailed(f"the server redirects to a {url.scheme}: address")
        proxy = self._proxy(url)
        host, port = (proxy.hostname or "", proxy.port or 80) if proxy else (url.hostname, url.port)
        timeout = attempt.timeout + 1  # The caller's deadline comes first.
        connection: http.client.HTTPConnection
        if url.scheme == "https":
            connection = http.client.HTTPSConnection(
                host, port or 443, timeout=timeout, context=_tls_context()
            )
            if proxy:
                connection.set_tunnel(url.hostname, url.port or 443, _proxy_login(proxy))
        else:
            connection = http.client.HTTPConnection(host, port or 80, timeout=timeout)
        try:
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            raise StoreFailed(f"{url.hostname}: bad certificate: {error.verify_message}") from error
        except NETWORK_ERRORS as error:
            connection.close()
            raise NotApplied(f"cannot connect to {host}: {describe(error)}") from error
        return as_connection(connection.sock)

    def _proxy(self, url: SplitResult) -> SplitResult | None:
        origin = (url.scheme, url.netloc)
        if origin not in self._proxies:
            proxy = urllib.request.getproxies().get(url.scheme)
            if not proxy or urllib.request.proxy_bypass(url.netloc):
                self._proxies[origin] = None
            else:
                self._proxies[origin] = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        return self._proxies[origin]


def basic_login(url: SplitResult) -> str:
    """The value of an authorization header for the user and password in `url`."""
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return "Basic " + base64.b64encode(login.encode()).decode()


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    return {"Proxy-Authorization": basic_login(proxy)} if proxy.username else {}


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
