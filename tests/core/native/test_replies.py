"""Seeded sequences of odd HTTP replies. A read gives the bytes of one version, or an error."""

import random
import re
import socketserver
from contextlib import suppress

import pytest
import trio

from arrayfs.core.base.errors import Changed, Denied, NotFound, StoreFailed, TooLarge
from arrayfs.core.stores.backend import ObjectInfo, Span
from arrayfs.core.stores.sources import Access, open_backend
from arrayfs.core.stores.store import Store
from tests.core.native.support import no_buffer_left
from tests.core.stores.test_http import head, serving

CASES = 200
HARMLESS = ["plain", "cut", "busy", "hang up", "whole", "chunked", "early", "short", "hints"]
HARMFUL = ["change", "untagged", "redirect", "late", "range", "length", "status", "noise"]
BAD_RANGES = ["", "bytes", "bytes */*", "bytes 0-1/*", "bytes -1-2/3", "bytes 0-1/", "items 0-1/2"]
BAD_RANGES += [f"bytes {'9' * 30}-1/2", f"bytes 0-1/{'9' * 19}", f"bytes {'9' * 18}-1/{'9' * 18}"]


class Object:
    """Answers with each of `faults` in turn, and then plainly."""

    def __init__(self, seed, dialect):
        self.random = rng = random.Random(seed)
        self.dialect = dialect
        self.versions = [rng.randbytes(rng.choice([0, 1, 7, 20_000, 70_000, 200_000]))]
        self.is_pinned = rng.random() < 0.3
        choices = HARMLESS + ["cut"] * 4 + HARMFUL * (rng.random() < 0.7)
        self.faults = rng.choices(choices, k=rng.randrange(1, 6))
        self.left = self.faults.copy()

    def generation(self):
        return f'"{len(self.versions)}"' if self.dialect == "web" else str(len(self.versions))

    def answer(self, request):
        """The bytes to send, after which the server hangs up."""
        rng = self.random
        fault = self.left.pop(0) if self.left else "plain"
        if fault in ("change", "untagged"):
            size = len(self.versions[-1])
            self.versions.append(rng.randbytes(rng.choice([size, size, size // 2, size + 9])))
        number = len(self.versions)
        wanted = re.search(r'(?:ifGenerationMatch=|If-Match: ")(\d+)', request)
        if wanted and int(wanted[1]) != number and rng.random() < 0.5:
            return head(412, "Content-Length: 0")
        match fault:
            case "hang up":
                return b""
            case "busy":
                return head(rng.choice([408, 429, 500, 503]), "Content-Length: 0")
            case "status":
                return head(rng.choice([204, 300, 304, 400, 403, 412, 999])) + bytes(70_000)
            case "redirect":
                place = rng.choice(["key", "./key#a", "?a=b c", "/x/../key", "/" + "é" * 999])
                return head(rng.choice([301, 302, 307]), f"Location: {place}") + b"moved"
        status, lines, body = self.part(request, fault)
        if fault != "untagged" or self.is_pinned:
            lines += [f'ETag: "{number}"', f"x-goog-generation: {number}"]
        return self.framed(status, lines, body, fault)

    def part(self, request, fault):
        rng, data = self.random, self.versions[-1]
        asked = re.search(r"Range: bytes=(\d*)-(\d*)", request)
        if fault == "range":
            return 206, [f"Content-Range: {rng.choice(BAD_RANGES)}"], b"xy"
        if not asked or fault == "whole":
            return 200, [], data
        first, last = asked.groups()
        start = int(first) if first else max(0, len(data) - int(last))
        stop = min(len(data), int(last) + 1) if first and last else len(data)
        if start >= stop:
            return 416, rng.choice([[], [f"Content-Range: bytes */{len(data)}"]]), b"no"
        if fault == "early":
            start = rng.randint(0, start)
        elif fault == "late":
            start = rng.randrange(start, stop)
        elif fault == "short":
            stop = rng.randint(start + 1, stop)
        return 206, [f"Content-Range: bytes {start}-{stop - 1}/{len(data)}"], data[start:stop]

    def framed(self, status, lines, body, fault):
        rng, length = self.random, f"Content-Length: {len(body)}"
        lines.append("Connection: close")
        if fault == "length":
            half = len(body) // 2
            stated = [
                [f"Content-Length: {half}", length],
                [length, f"Content-Length: {half}"],
                [f"Content-Length: {half}, {len(body)}"],
                [f"Content-Length: {half}x"],
                [f"Content-Length: {'9' * 25}"],
                [length, "Transfer-Encoding: identity"],
            ]
            return head(status, *lines, *rng.choice(stated)) + body[:half]
        if fault == "chunked" or (fault != "plain" and rng.random() < 0.3):
            pieces = [body[at : at + 9000] for at in range(0, len(body), 9000)]
            body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
            length = "Transfer-Encoding: chunked"
        start = bytearray(head(status, length, *lines))
        if fault == "noise":
            for _ in range(rng.randrange(1, 5)):
                at = rng.randrange(len(start))
                start[at : at + rng.randrange(3)] = rng.choices(b'\0\r\n :-/"09\xff', k=2)
        reply = head(103, "Content-Length: 1") * (fault == "hints") + start + body
        return reply[: rng.randrange(len(reply))] if fault == "cut" else reply


async def check_read(store, key, stored):
    rng, size = random.Random(key), len(stored.versions[0])
    start = rng.randint(0, size + 2)
    span = rng.choice([Span(), Span(start), Span(-start - 1), Span(start, start + size // 2)])
    pinned = ObjectInfo(size, stored.generation(), 0) if stored.is_pinned else None
    try:
        fetched = await store.read(key, span, pinned=pinned, limit=1 << 30)
    except (Changed, Denied, NotFound, StoreFailed, TooLarge):
        assert not set(stored.faults) <= set(HARMLESS), (key, stored.faults)
        return
    if "noise" not in stored.faults:  # Such a head may tell a lie that nobody could see through.
        versions = stored.versions[:1] if pinned else stored.versions
        found = bytes(fetched.data), fetched.info.size
        is_right = found in [(data[span.start : span.stop], len(data)) for data in versions]
        assert is_right, (key, stored.faults)


@pytest.mark.parametrize("dialect", ["web", "s3", "gs"])
async def test_a_read_gives_one_version_or_an_error(dialect):
    current = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            stored = current[-1]
            request = b"".join(iter(lambda: self.rfile.readline().lstrip(), b"")).decode()
            with suppress(ConnectionError):
                self.wfile.write(stored.answer(request))

    with serving(Handler, None) as url, no_buffer_left(), trio.fail_after(100):
        access = Access() if dialect == "web" else Access(endpoint=url, anonymous=True)
        store = Store(open_backend(url if dialect == "web" else f"{dialect}://b", access), 30)
        for case in range(CASES):
            current[:] = [Object(f"{dialect} {case}", dialect)]
            await check_read(store, f"{case}/key", current[0])
    assert store.source.in_flight == 0
