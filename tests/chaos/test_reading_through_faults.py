"""What chaos runs found in the back ends."""

import asyncio

from roomlog.bus import LogUnreachable, open_log
from roomlog.bus.jetstream_cursor import Cursor
from support.logs import fill, following, read_all


async def test_a_reader_keeps_up_while_no_consumer_can_be_made(nats_url, room_name, monkeypatch):
    """As when the cluster has lost the node that places consumers, and the stream has not."""
    tries, placed, real_open = [], asyncio.Event(), Cursor.open

    async def open_late(stream, start):
        tries.append(start)
        if len(tries) == 1:
            raise LogUnreachable("no answer")
        await placed.wait()
        return await real_open(stream, start)

    async with await open_log(nats_url, room_name) as log:
        await log.append("a", b"first")
        with monkeypatch.context() as patch:
            patch.setattr(Cursor, "open", open_late)
            async with following(log) as follower:
                for number in range(5):
                    await follower.reaches(await log.append("a", b"%d" % number))
                placed.set()
                for number in range(5, 50):
                    entries = await follower.reaches(await log.append("a", b"%d" % number))
        assert len(tries) == 2
        assert entries == await read_all(log)


async def test_a_backlog_is_left_to_the_consumer_once_there_is_one(
    nats_url, room_name, monkeypatch
):
    """One by one, over a slow link, a reader would chase a busy room's end for many seconds."""
    opened, asked, real_open = [], [], Cursor.open
    ready = asyncio.Event()

    async def open_at_second_try(stream, start):
        opened.append(start)
        if len(opened) == 1:
            raise LogUnreachable("no answer")
        cursor = await real_open(stream, start)
        ready.set()
        return cursor

    async def slow_entry(position):
        if len(opened) > 1:
            asked.append(position)
            await ready.wait()
        return await real_entry(position)

    async with await open_log(nats_url, room_name) as log:
        await fill(log, 400)
        real_entry = log.stream.entry
        monkeypatch.setattr(Cursor, "open", open_at_second_try)
        monkeypatch.setattr(log.stream, "entry", slow_entry)
        async with following(log) as follower:
            entries = await follower.reaches(400)
    assert [entry.body for entry in entries] == [b"%d" % number for number in range(400)]
    assert max(asked) <= 32
