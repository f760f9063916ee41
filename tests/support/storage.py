"""Helpers for tests of readers, snapshots, exports and the commands that look after a log."""

import asyncio
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec

from roomlog.bus.reader import Listener
from roomlog.cli.main import main
from roomlog.protocol import snapshot
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState

ROOMLOG = [sys.executable, "-m", "roomlog.cli"]


async def post(log, kind, sender="a", **fields):
    return await log.append(sender, json.dumps({"type": kind, **fields}).encode())


async def post_ticks(log, count, sender="a"):
    return max(await asyncio.gather(*(post(log, "room.tick", sender) for _ in range(count))))


def fold(entries):
    """A full replay: the state, and each verdict as it was when it was given."""
    state = RoomState()
    return state, [plain(judge(state, entry).verdict) for entry in entries]


def plain(verdict):
    return json.loads(msgspec.json.encode(verdict))


def snapshot_of(entries):
    return snapshot.dump(fold(entries)[0], entries[-1])


class Recorder(Listener):
    def __init__(self, reader):
        self.verdicts = {}
        self.positions = []
        self.skips = 0
        self.failures = []
        reader.listeners.append(self)

    def on_entry(self, judged):
        self.positions.append(judged.entry.position)
        self.verdicts[judged.entry.position] = plain(judged.verdict)

    def on_skip(self):
        self.skips += 1

    def on_failure(self, error):
        self.failures.append(error)


def roomlog(*args, stdin=b"", expect=0):
    """Run the command. Returns its output, or its one line of complaint if it made one.

    It runs in a thread, since starting Python costs far more than any of these commands.
    """
    streams = [io.TextIOWrapper(io.BytesIO(data), "utf-8") for data in (stdin, b"", b"")]
    standard = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
    with mock.patch.multiple(sys, **standard), ThreadPoolExecutor(1) as thread:
        try:
            code = thread.submit(main, list(map(str, args))).result()
        except SystemExit as stop:
            code = stop.code
    return _outcome(code, *(stream.detach().getvalue() for stream in streams[1:]), expect)


def roomlog_process(*args, expect=0):
    """`roomlog`, for a command that needs a process of its own."""
    done = subprocess.run([*ROOMLOG, *map(str, args)], input=b"", capture_output=True)
    return _outcome(done.returncode, done.stdout, done.stderr, expect)


def _outcome(code, output, complaint, expect):
    assert code == expect, (output, complaint)
    if expect and complaint:
        [line] = complaint.decode().splitlines()
        return line
    assert complaint == b""
    return output.decode()


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]
