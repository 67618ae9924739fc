"""HTTP requests over pooled connections: TLS, proxies and redirects."""

import base64
import functools
import socket
import ssl
import time
import urllib.request
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from arrayfs.core.base import __version__
from arrayfs.core.base.errors import StoreFailed
from arrayfs.core.stores.backend import Attempt, NotApplied, Transient
from arrayfs.core.stores.connections import Connection, NestedTls, as_connection
from arrayfs.core.stores.http_reply import NETWORK_ERRORS, Body, Reply, describe

_IDLE_SECONDS = 15  # Older connections may have been silently dropped by the network.
_REDIRECTS = 10
_PORTS = {"http": 80, "https": 443}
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
            target = urljoin(url, quote(target.partition("#")[0], _URL_MARKS, "latin-1"))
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
        if url.scheme not in _PORTS or not url.hostname:
            raise StoreFailed(f"the server redirects to a {url.scheme}: address")
        proxy = self._proxy(url)
        first = proxy or url
        if first.scheme not in _PORTS or not first.hostname:
            raise StoreFailed(f"{url.scheme}_proxy must start with http:// or https:// and a host")
        timeout = attempt.timeout + 1  # The caller's deadline comes first.
        host = first.hostname
        try:
            with ExitStack() as on_failure:
                link = socket.create_connection((host, first.port or _PORTS[first.scheme]), timeout)
                on_failure.callback(lambda: link.close())
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if first.scheme == "https":
                    link = _tls_context().wrap_socket(link, server_hostname=host)
                connection: Connection | None = None
                if proxy and url.scheme == "https":
                    _open_tunnel(Connection(link), url, proxy, timeout)
                    host = url.hostname
                    if proxy.scheme == "https":
                        connection = NestedTls(link, _tls_context(), host)
                    else:
                        link = _tls_context().wrap_socket(link, server_hostname=host)
                on_failure.pop_all()
        except ssl.SSLCertVerificationError as error:
            raise StoreFailed(f"{host}: bad certificate: {error.verify_message}") from error
        except (*NETWORK_ERRORS, Transient) as error:
            raise NotApplied(f"cannot connect to {host}: {describe(error)}") from error
        return connection or as_connection(link)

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


def _open_tunnel(link: Connection, url: SplitResult, proxy: SplitResult, timeout: float) -> None:
    host = (url.hostname or "").encode("idna").decode()
    target = f"{f'[{host}]' if ':' in host else host}:{url.port or 443}"
    headers = {"Host": target, **_proxy_login(proxy)}
    reply = Reply(link, "CONNECT", target, headers, target, Attempt(timeout))
    if reply.status != 200:
        raise Transient(f"the proxy answered HTTP {reply.status} {reply.reason}")


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    return {"Proxy-Authorization": basic_login(proxy)} if proxy.username else {}


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
