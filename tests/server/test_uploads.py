"""Bodies that come slowly, or many at once, sent to the server's app in this process."""

import asyncio
import json

import pytest

from mlflow_stoker.server import limits
from tests.support.engine import running
from tests.support.internals import make_app

BODY = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
KIB = 2**10


@pytest.fixture(scope="module")
def scorer(tiny):
    with running(tiny(), max_sequences=1, max_queue=1) as scorer:
        yield scorer


@pytest.fixture
def app(scorer):
    return make_app(scorer)


class Upload:
    def __init__(self, app, start, *, more=True):
        self._pieces, self._sent = asyncio.Queue(), asyncio.Queue()
        self.add(start, more=more)
        scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
        scope |= {"headers": [], "query_string": b""}
        self.task = asyncio.ensure_future(app(scope, self._pieces.get, self._sent.put))

    def add(self, piece, *, more=True):
        self._pieces.put_nowait({"type": "http.request", "body": piece, "more_body": more})

    def leave(self):
        self._pieces.put_nowait({"type": "http.disconnect"})
        return self.task

    async def status(self):
        await self.task
        return self._sent.get_nowait()["status"]


def post(app, size=0):
    return Upload(app, BODY.ljust(size), more=False).status()


def test_a_place_is_taken_only_once_the_body_is_in(app):
    async def run():
        stalled = [Upload(app, BODY[:1]) for _ in range(20)]
        assert await post(app) == 200
        for upload in stalled:
            upload.add(BODY[1:], more=False)
        statuses = [await upload.status() for upload in stalled]
        assert (statuses[0], statuses[2:]) == (200, [429] * 18)
        assert await post(app) == 200

    asyncio.run(run())


def test_a_body_may_neither_stall_nor_trickle(app, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE", 0.2)

    async def run():
        stalled, trickling = Upload(app, b" " * 30 * KIB * KIB), Upload(app, b" ")
        while not trickling.task.done():
            trickling.add(b" ")
            await asyncio.sleep(0.01)
        assert await trickling.status() == 408
        assert await asyncio.wait_for(stalled.status(), 60) == 408

    asyncio.run(run())


def test_a_steady_body_may_take_longer_than_any_pause_may(app, monkeypatch):
    async def run():
        loop, upload = asyncio.get_running_loop(), Upload(app, BODY)
        start = loop.time()
        for seconds in range(0, 50, 10):
            monkeypatch.setattr(loop, "time", lambda now=start + seconds: now)
            upload.add(b" " * 10 * limits.SLOWEST_RATE)
            for _ in range(5):
                await asyncio.sleep(0)
        upload.add(b"", more=False)
        assert await upload.status() == 200

    asyncio.run(run())


def test_the_memory_of_bodies_is_bounded_and_leaves_room_for_smaller_ones(app, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 4096 * KIB)

    async def run():
        large = [Upload(app, b" " * 1024 * KIB) for _ in range(3)]
        assert await post(app, 1024 * KIB) == 429
        assert await post(app, 400 * KIB) == 200
        await large[0].leave()
        assert [await post(app, 1024 * KIB) for _ in range(5)] == [200] * 5

    asyncio.run(run())
