"""A stalled reply is asked for again; a slow store or a slow process causes no extra requests."""

import pytest

from arrayfs.core.stores.sources import Access, open_backend
from arrayfs.core.stores.store import Store
from tests.core.stores.test_http import HANG_UP, OK, head, scripted

FOR_EVER = 100  # Seconds; longer than the timeout.
REST = [head(206, "Content-Length: 4", "Content-Range: bytes 2-5/6", 'ETag: "1"'), b"cdef"]
UNTIL_CLOSED = b"HTTP/1.0 200 OK\r\n\r\n"


@pytest.mark.parametrize(
    ("replies", "asked_again"),
    [
        ([[FOR_EVER], OK], "GET /key"),
        ([[OK[0], b"ab", FOR_EVER], REST], "Range: bytes=2-5"),
        ([[UNTIL_CLOSED, b"ab", FOR_EVER], [UNTIL_CLOSED, b"abcdef", HANG_UP]], "GET /key"),
    ],
    ids=["head", "body", "unsized-body"],
)
async def test_a_stalled_reply_is_asked_for_again(replies, asked_again):
    with (
        scripted(*[OK] * 8, *replies) as (url, requests),
    ):
        backend = open_backend(url, Access())
        store = Store(backend, 40)
        for _ in range(9):
            assert (await store.read("key")).data == b"abcdef"
    assert len(requests) == 10
    assert asked_again in requests[-1]
