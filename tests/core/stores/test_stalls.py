"""A stalled reply is asked for again; a slow store or a slow process causes no extra requests."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from arrayfs.core.stores import stalls
from arrayfs.core.stores.backend import Attempt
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
async def test_a_stalled_reply_is_asked_for_again(replies, asked_again, monkeypatch):
    monkeypatch.setattr(stalls, "_MIN_SILENCE_ALONE", 0.3)
    monkeypatch.setattr("arrayfs.core.stores.retry._REISSUE_AFTER", FOR_EVER)
    with (
        scripted(*[OK] * 8, *replies) as (url, requests),
        closing(open_backend(url, Access())) as backend,
    ):
        store = Store(backend, 40)
        for _ in range(9):
            assert (await store.read("key")).data == b"abcdef"
    assert len(requests) == 10
    assert asked_again in requests[-1]


class Scene:
    """Requests to a store that usually answers in 30 ms, on a clock that the test moves."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        clock = SimpleNamespace(monotonic=lambda: self.now)
        monkeypatch.setattr(stalls, "time", clock)
        monkeypatch.setattr("arrayfs.core.stores.backend.time", clock)
        self.judge = stalls.StallDetector()
        self._open = []
        self.answer(50)

    def send(self, count=1, unread=False):
        attempts = [Attempt(60) for _ in range(count)]
        for attempt in attempts:
            self._open.append(attempt.interruptible(lambda: None))
            self._open[-1].__enter__()
            attempt.await_reply(lambda: unread)
        return attempts

    def answer(self, count, seconds=0.03, after_stall=0):
        for _ in range(count):
            (attempt,) = self.send()
            self.now += seconds
            attempt.note_received()
            self.judge.note_answer(attempt, after_stall)

    def cut(self, attempts):
        return sum(bool(self.judge.cut_if_stalled(attempt, 0)) for attempt in attempts)


@pytest.fixture
def scene(monkeypatch):
    return Scene(monkeypatch)


def test_a_reply_that_others_overtake_is_cut_and_sooner_once_that_has_helped(scene):
    stalled = scene.send()
    scene.answer(5)
    assert scene.cut(stalled) == 0
    scene.answer(2)
    assert scene.cut(stalled) == 1
    scene.answer(1, after_stall=0.21)
    stalled = scene.send()
    scene.answer(4)
    assert scene.cut(stalled) == 1


def test_the_threshold_follows_the_store(scene):
    scene.answer(20, seconds=2)
    slow = scene.send()
    scene.answer(1, seconds=2)
    assert scene.cut(slow) == 0
    scene.answer(2, seconds=2)
    assert scene.cut(slow) == 1


@pytest.mark.parametrize(("silent", "cut"), [(1, 1), (5, 5), (20, 0)])
def test_the_few_of_a_batch_that_stall_are_cut_though_nothing_was_sent_later(scene, silent, cut):
    batch = scene.send(64)
    scene.now += 0.03
    for attempt in batch[silent:]:
        attempt.note_received()
        scene.judge.note_answer(attempt, 0)
    scene.now += 0.1
    assert scene.cut(batch[:silent]) == 0
    scene.now += 0.1
    assert scene.cut(batch[:silent]) == cut


def test_a_store_that_falls_silent_gets_one_extra_request_at_a_time(scene):
    waiting = scene.send(64)
    scene.now += 1
    assert scene.cut(waiting) == 0
    scene.now += 1
    assert scene.cut(waiting) == 1


def test_a_reply_that_waits_for_us_is_not_cut(scene):
    arrived = scene.send(unread=True)
    scene.answer(200)
    assert scene.cut(arrived) == 0


def test_extra_requests_are_capped(scene):
    scene.answer(1, after_stall=1)
    cut = 0
    for _ in range(100):
        stalled = scene.send(10)
        scene.answer(10)
        cut += scene.cut(stalled)
    assert 50 <= cut <= 16 + 50
