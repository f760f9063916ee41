"""Where a reader keeps its finished tasks changes no verdict, view or snapshot."""

import io
import pickle
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from roomlog.bus.spool import new_state
from roomlog.protocol import finished_tasks, packing, pieces, snapshot
from roomlog.protocol.codec import encode
from roomlog.protocol.finished_tasks import Pages
from roomlog.protocol.model import FINISHED_STATES
from roomlog.protocol.packing import Span, in_memory
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.views import room_view
from roomlog.simulator.hostile import hostile_log
from support.transcript import Transcript


@pytest.fixture
def tiny(monkeypatch):
    """So that a short log has many pages and large values, and a snapshot is read in parts."""
    monkeypatch.setattr(snapshot, "PAGE_POSITIONS", 32)
    monkeypatch.setattr(snapshot, "PAGE_LEAST", 1)
    monkeypatch.setattr(finished_tasks, "_MOST_DEFLATED", 800)
    monkeypatch.setattr(packing, "LARGE_BYTES", 0)
    for module in (pieces, snapshot):
        monkeypatch.setattr(module, "WHOLE_BYTES", 300)
        monkeypatch.setattr(module, "READ_BYTES", 200)


def loaded(data, last, lazy=True):
    room = new_state()
    for _ in snapshot.load_into(room, data, last, lazy=lazy):
        pass
    return room


def finish(room, count, payload=None, first=0):
    tokens = []
    for n in range(first, first + count):
        room.post("a", "task.announce", task_id=f"t{n}", payload=payload or [n], ack="auto")
        tokens.append(room.post("b", "task.claim", task_id=f"t{n}").token)
        assert room.post("b", "task.complete", token=tokens[-1], result=n).ok
    return tokens


def test_a_lazy_reader_never_differs_from_one_that_replayed(tiny, monkeypatch):
    opened, open_page = Counter(), Pages.open

    def counting(self, number):
        page = self.closed[number][0]
        opened["due" if page.first_due and page.first_due <= lazy.clock else "looked up"] += 1
        open_page(self, number)

    monkeypatch.setattr(Pages, "open", counting)
    for seed, kind in enumerate([{"protocol": 2}] * 8 + [{"upgrade_at": 150}, {}] * 2):
        chance, replayed, lazy = Random(seed), RoomState(), new_state()
        monkeypatch.setattr(snapshot, "PAGE_LEAST", 1 + seed % 2)
        for entry in hostile_log(seed, 400, **kind):
            assert encode(judge(lazy, entry).verdict) == encode(judge(replayed, entry).verdict)
            assert (len(lazy.tasks), lazy.size) == (len(replayed.tasks), replayed.size)
            if chance.random() < 0.1:
                unfinished = [
                    t.id for t in replayed.tasks.values() if t.state not in FINISHED_STATES
                ]
                assert [task.id for task in lazy.unfinished_tasks()] == unfinished
                data = snapshot.dump(lazy, entry)
                assert data == snapshot.dump(replayed, entry)
                lazy = loaded(data, entry, lazy=chance.random() < 0.9)
        assert encode(room_view(lazy)) == encode(room_view(replayed))
        assert list(lazy.tasks) == list(replayed.tasks)
        assert sorted(lazy.task_of_token) == sorted(replayed.task_of_token)
        assert sorted(lazy.forgetting) == sorted(replayed.forgetting)
    assert min(opened["due"], opened["looked up"]) >= 10, opened


def test_only_the_page_that_is_asked_for_is_decoded():
    room = Transcript(2, remember_seconds=100)
    finish(room, 300)
    room.wait(10)
    tokens = finish(room, 900, first=300)
    data = snapshot.dump(room.room, room.last)
    room.room = state = loaded(data, room.last)
    assert snapshot.dump(state, room.last) == data
    assert len(data) < 1200 * 50
    room.post("c", "lease.release", token=room.post("c", "lease.acquire", resources=["x"]).token)
    assert room.post("c", "task.complete", token=tokens[400] + 1000).code == "stale_token"
    assert "new" not in state.tasks
    assert (len(state.tasks), len(state.pages.tasks), len(state.pages.closed)) == (1200, 0, 4)

    assert state.tasks["t1199"].result == 1199
    assert [*state.pages.closed] == [0, 1, 2]
    assert state.task_of_token[tokens[500]].id == "t800"
    assert [*state.pages.closed] == [0, 1]
    room.wait(90)
    room.post("c", "room.tick")
    assert (len(state.tasks), [*state.pages.closed]) == (900, [1])
    assert len(state.task_of_token) == 900
    assert [task.id for task in state.tasks.values()] == [f"t{n}" for n in range(300, 1200)]


@pytest.mark.parametrize("length", [1, 60_000])
def test_a_page_holds_the_same_state_compressed_or_not(length):
    room = Transcript(2)
    finish(room, 20, "x" * length)
    data, flat = (snapshot.dump(room.room, room.last, paged=each) for each in (True, False))
    assert (b'"producer"' in data, b'"pages"' in flat) == (length > 1, False)
    assert snapshot.dump(loaded(data, room.last), room.last, paged=False) == flat


def test_tasks_that_were_announced_in_a_row_are_compressed():
    room = Transcript(2)
    for n in range(1000):
        room.post("a", "task.announce", task_id=f"t{n}", payload="x" * 300)
    for n in range(1000):
        room.post("a", "task.cancel", task_id=f"t{n}")
    assert len(snapshot.dump(room.room, room.last)) < 1000 * 50


class Disk:
    """A snapshot in a file that a test can damage, or whose next reads it can make fail."""

    def __init__(self, data):
        self.data, self.reads_left = bytearray(data), -1

    def __len__(self):
        return len(self.data)

    def __getitem__(self, part):
        self.reads_left -= 1
        if self.reads_left == -1:
            raise OSError("Input/output error")
        return bytes(self.data[part])


def test_a_read_that_fails_leaves_the_state_as_it_was(tiny):
    room = Transcript(2)
    finish(room, 20)
    data = snapshot.dump(room.room, room.last)
    for reads in range(100):
        state = loaded(disk := Disk(data), room.last)
        disk.reads_left = reads
        with suppress(OSError):
            state.tasks.get("t1")
            break
        assert len(state.tasks) == 20
        assert "t19" in state.tasks
        assert snapshot.dump(state, room.last) == data
    assert 5 < reads < 99


@pytest.mark.parametrize("length", [1, 60_000])
def test_a_page_that_was_damaged_after_loading_is_neither_used_nor_passed_on(length):
    room = Transcript(2)
    finish(room, 20, "x" * length)
    data = snapshot.dump(room.room, room.last)
    start = data.index(b"\n") + 1
    for at in (start + 20, start + snapshot.read_header(data).pages - 400):
        state = loaded(disk := Disk(data), room.last)
        disk.data[at] ^= 1
        with pytest.raises(snapshot.BadSnapshot, match="page of finished tasks is damaged"):
            state.tasks.get("t1")
        with pytest.raises(snapshot.BadSnapshot, match="page of finished tasks is damaged"):
            snapshot.dump(state, room.last)


def test_a_token_between_those_of_a_page_is_unknown():
    room = Transcript(2)
    finish(room, 20)
    room.wait(1)
    token = room.post("c", "lease.acquire", resources=["x"]).token
    finish(room, 20, first=20)
    assert loaded(snapshot.dump(room.room, room.last), room.last).task_of_token.get(token) is None


def test_a_page_may_open_between_two_pieces_of_a_snapshot():
    room = Transcript(2)
    finish(room, 2100)
    data = snapshot.dump(room.room, room.last)
    state = loaded(data, room.last)
    writer, body = snapshot.Writer(state, room.last), b""
    for count, piece in enumerate(writer.body()):
        body += piece
        assert f"t{2099 - 300 * count % 2100}" in state.tasks
    assert writer.header() + body == data


def test_a_snapshot_written_to_a_file_loads():
    room, file = Transcript(2), io.BytesIO(b"before\n")
    finish(room, 20)
    file.seek(7)
    snapshot.write_to(file, room.room, room.last)
    state = loaded(file.getvalue()[7:], room.last)
    assert snapshot.dump(state, room.last) == snapshot.dump(room.room, room.last)


def test_stored_pages_still_open():
    """Never edit the fixture to pass: it pins the format."""
    room = Transcript(2)
    finish(room, 20)
    data = (Path(__file__).parents[1] / "fixtures" / "pages-2.bin").read_bytes()
    state = loaded(data, room.last)
    assert len(state.pages.closed) == 1
    assert state.tasks["t7"].payload == [7]
    assert room_view(state).tasks == room_view(room.room).tasks
    assert sorted(state.forgetting) == sorted(room.room.forgetting)


@pytest.mark.parametrize("protocol", [1, 2])
def test_a_value_that_looks_like_a_snapshot_is_only_a_value(tiny, protocol):
    room = Transcript(protocol)
    room.post("tasks", "member.join", capabilities=[',"tasks":['] * 30)
    text = '"},{"id":"é\\"],"leases":[' * 20
    payload = {"tasks": [{"id": "x", "position": 1}, {"id": text}], "leases": []}
    finish(room, 3, payload)
    state = loaded(snapshot.dump(room.room, room.last), room.last)
    assert [task.payload for task in state.tasks.values()] == [payload] * 3
    moved = state.tasks["t0"].packed_payload
    assert type(moved) is Span
    assert in_memory(moved) == in_memory(room.room.tasks["t0"].packed_payload)
    assert pickle.loads(pickle.dumps(state)).tasks["t1"].payload == payload


@pytest.mark.parametrize("text", [b'[{"a":1},{"b":', b'[{"a":1}', b"[{]", b"[", b""])
def test_an_array_that_does_not_end_is_refused(text):
    with pytest.raises(snapshot.BadSnapshot, match="does not end"):
        list(pieces.split_array(text, 0))
