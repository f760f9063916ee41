"""The floors: the same stores with no rules on top, through their usual Python clients."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from itertools import count
from pathlib import Path

import nats
from figures import Operation
from nats.aio.msg import Msg
from nats.js import api
from stage import check

from roomlog.bus import open_log

# As long as what the library sends for a lease.
_BODY = b'{"n":%d,"rest":"' + b"x" * 150 + b'"}'


class Echoes:
    """Makes bodies, and tells each one's sender when it has been read back."""

    def __init__(self) -> None:
        self._numbers = count()
        self._waiting: dict[bytes, asyncio.Future[None]] = {}
        self._loop = asyncio.get_running_loop()

    def new(self) -> tuple[bytes, asyncio.Future[None]]:
        body = _BODY % next(self._numbers)
        self._waiting[body] = echo = self._loop.create_future()
        return body, echo

    def heard(self, body: bytes) -> None:
        self._waiting.pop(body).set_result(None)


@asynccontextmanager
async def two_appends(url: str) -> AsyncIterator[Operation]:
    """Publish with no reply subject, and take the read-back as the only acknowledgement."""
    echoes = Echoes()

    async def read_back(message: Msg) -> None:
        echoes.heard(message.data)

    async def operation() -> None:
        for _ in range(2):
            body, echo = echoes.new()
            await client.publish("floor", body)
            await echo

    async with await nats.connect(url) as client:
        stream = client.jetstream()
        await stream.add_stream(name="floor", subjects=["floor"])
        await client.subscribe("echoes", cb=read_back)
        push = api.ConsumerConfig(
            deliver_subject="echoes", ack_policy=api.AckPolicy.NONE, mem_storage=True
        )
        await stream.add_consumer("floor", push)
        yield operation


@asynccontextmanager
async def two_log_appends(url: str) -> AsyncIterator[Operation]:
    """The same through roomlog's own `Log`, so that only the rules and the harness are missing."""
    echoes = Echoes()

    async def read_back() -> None:
        async with aclosing(log.follow(None)) as batches:
            async for batch in batches:
                for entry in batch:
                    echoes.heard(entry.body)

    async def operation() -> None:
        for _ in range(2):
            body, echo = echoes.new()
            await log.send("bare", body)
            await echo

    async with await open_log(url, "bare") as log, running(read_back):
        yield operation


@asynccontextmanager
async def kv_create_delete(url: str) -> AsyncIterator[Operation]:
    async def operation() -> None:
        await bucket.delete("lock", last=await bucket.create("lock", b"holder"))

    async with await nats.connect(url) as client:
        bucket = await client.jetstream().create_key_value(bucket="locks")
        yield operation


@asynccontextmanager
async def work_queue(url: str, in_flight: int) -> AsyncIterator[Operation]:
    """A stored publish, a pull and an ack. No result travels back: the two ends share memory."""
    echoes = Echoes()

    async def work() -> None:
        while True:
            with suppress(TimeoutError):
                for message in await queue.fetch(in_flight, timeout=60):
                    await message.ack()
                    echoes.heard(message.data)

    async def operation() -> None:
        body, done = echoes.new()
        await stream.publish("jobs", body, timeout=60)
        await done

    async with await nats.connect(url) as producer, await nats.connect(url) as worker:
        stream = producer.jetstream()
        retention = api.RetentionPolicy.WORK_QUEUE
        await stream.add_stream(name="jobs", subjects=["jobs"], retention=retention)
        queue = await worker.jetstream().pull_subscribe("jobs", "workers")
        async with running(work):
            yield operation


@asynccontextmanager
async def two_commits(path: Path) -> AsyncIterator[Operation]:
    """As durable as the embedded log's, but on the caller's own thread, which they block."""
    calls = 0

    async def operation() -> None:
        nonlocal calls
        calls += 1
        for _ in range(2):
            db.execute("INSERT INTO entries (body) VALUES (?)", (_BODY % calls,))

    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("CREATE TABLE entries (id INTEGER PRIMARY KEY, body BLOB NOT NULL)")
        yield operation
        [(rows,)] = db.execute("SELECT count(*) FROM entries")
        check(rows == 2 * calls, f"bare SQLite kept {rows} of {2 * calls} rows")


@asynccontextmanager
async def running(work: Operation) -> AsyncIterator[None]:
    """Run `work` beside the block. If it fails, so does the block."""

    async def run() -> None:
        await work()

    async with asyncio.TaskGroup() as group:
        task = group.create_task(run())
        yield
        # On Python 3.11, nats-py can swallow a cancellation.
        while task.cancel():
            await asyncio.wait([task], timeout=0.1)
