"""An HTTP proxy in front of a store, which fails, drops or alters its requests.

It passes on one change at a time: moto checks a condition and then stores, with no lock between.
"""

import http.client
import itertools
import random
import threading
from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Exchange:
    method: str
    path: str
    headers: dict
    body: bytes
    proxy: "Proxy"

    @property
    def changes(self):
        return self.method not in ("GET", "HEAD")

    def forward(self):
        """The store's status, headers and body."""
        with (
            closing(http.client.HTTPConnection(self.proxy.target, timeout=30)) as store,
            self.proxy.changing if self.changes else nullcontext(),
        ):
            store.request(self.method, self.path, self.body, self.headers)
            reply = store.getresponse()
            return reply.status, reply.getheaders(), reply.read()


def status(code):
    return code, [("Content-Length", "0")], b""


def page(code, body=b"404 page not found\n", kind="text/html"):
    return code, [("Content-Length", str(len(body))), ("Content-Type", kind)], body


def redirect(target):
    return 302, [("Content-Length", "0"), ("Location", target)], b""


class Proxy(ThreadingHTTPServer):
    """`handle` gives the reply to an `Exchange`, or None to hang up."""

    request_queue_size = 256

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = url.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.changing = threading.Lock()
        self.handle = Exchange.forward
        self.faults = Counter()

    def once(self, handle, when=lambda exchange: exchange.changes):
        """Have `handle` answer the next request for which `when` holds."""
        waiting = [handle]

        def choose(exchange):
            if waiting and when(exchange):
                self.faults["once"] += 1
                return waiting.pop()(exchange)
            return exchange.forward()

        self.handle = choose

    def at_random(self, share):
        """Fail that share of requests, and lose the reply to every fourth change."""
        dice, changes = random.Random(0), itertools.count(1)

        def handle(exchange):
            if dice.random() < share:
                self.faults["failed"] += 1
                return status(503)
            reply = exchange.forward()
            if exchange.changes and reply[0] < 400 and not next(changes) % 4:
                self.faults["lost"] += 1
                return None
            return reply

        self.handle = handle

    def handle_error(self, request, client_address):
        """Clients hang up on requests that they no longer need."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body, reply = self.rfile.read(length), None
        if len(body) == length:
            exchange = Exchange(self.command, self.path, dict(self.headers), body, self.server)
            reply = self.server.handle(exchange)
        if reply is None:
            self.close_connection = True
            return
        code, headers, body = reply
        self.send_response_only(code)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def proxying(url):
    with Proxy(url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
