"""What no vector can reach: misuse, names, snapshots, export lines and the bounds on memory."""

from contextlib import suppress
from random import Random
from zlib import crc32

import msgspec
import pytest

import roomlog.protocol
from roomlog.protocol import json_members, snapshot
from roomlog.protocol.codec import InvalidMessage, decode, encode
from roomlog.protocol.entry import Entry, position_of
from roomlog.protocol.export_format import from_line, to_line
from roomlog.protocol.harmless import is_harmless
from roomlog.protocol.indexes.priority_queue import PriorityQueue
from roomlog.protocol.messages import TaskClaim
from roomlog.protocol.names import check_agent_name, check_room_name
from roomlog.protocol.pieces import PIECE_ITEMS, PieceWriter
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import parse_time
from roomlog.protocol.views import record_view
from support.transcript import Transcript

TICK = b'{"type":"room.tick"}'
HEAD = b'{"id":"msg_1","from":"a","ts":"1970-01-01T00:00:00.000000Z",'


def test_encoding_leaves_defaults_out():
    assert encode(TaskClaim(task_id="t")) == b'{"type":"task.claim","task_id":"t"}'
    assert decode(encode({"type": "task.claim", "task_id": "t"})) == TaskClaim(task_id="t")


def test_what_is_not_json_cannot_be_encoded():
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidMessage, match="nests deeper than 64"):
        encode({"type": "note", "x": loop})
    with pytest.raises(InvalidMessage, match="cannot be written as JSON"):
        encode({"type": "note", "x": object()})


def test_message_ids():
    assert [position_of(text) for text in ("msg_0", "msg_2a")] == [0, 42]
    for text in ("2a", "msg_", "msg_2A", "msg_02a", "msg_-1", "msg_1_0", "msg_" + "f" * 14):
        with pytest.raises(ValueError, match="not a message id"):
            position_of(text)


def test_names():
    assert (check_agent_name("Worker_2"), check_room_name("release-2")) == ("Worker_2", "release-2")
    with pytest.raises(ValueError, match="not an agent name"):
        check_agent_name("worker.2")
    with pytest.raises(ValueError, match="not a room name"):
        check_room_name("Release")


def test_an_entry_out_of_order_is_misuse_and_changes_nothing():
    room = RoomState()
    with pytest.raises(ValueError, match="expected msg_1, not msg_2"):
        judge(room, Entry(2, "a", 5, TICK))
    assert (room.position, room.clock) == (0, 0)


def test_keys_that_have_run_out_leave_memory():
    room = RoomState()
    judge(room, Entry(1, "a", 0, b'{"type":"room.open","protocol":1,"remember_seconds":2}'))
    for second in range(100):
        body = encode({"type": "room.tick", "idempotency_key": f"k{second}"})
        judge(room, Entry(second + 2, "a", second * 1_000_000, body))
    assert [key for _, key in room.keys.uses] == ["k97", "k98", "k99"]


def test_small_messages_cannot_make_a_reader_keep_a_large_payload_without_end():
    room = Transcript(2, max_bytes=2**20)
    room.post("p", "task.announce", task_id="t", ack="auto", payload=["x" * 500_000])
    for n in range(1000):
        if not (claim := room.post("w", "task.claim", idempotency_key=f"k{n}")).ok:
            break
        room.post("w", "lease.release", token=claim.token, refund=True)
    assert (n, claim.code) == (2**26 // 500_000 + 1, "limit_exceeded")
    room.room = snapshot.load(snapshot.dump(room.room, room.last), room.last)
    assert room.post("w", "task.claim", idempotency_key="more").code == "limit_exceeded"
    assert room.post("another", "task.claim", idempotency_key="more").ok


def test_a_key_keeps_none_of_its_entrys_events():
    room = Transcript(2)
    room.post("p", "task.announce", task_id="t")
    assert room.post("p", "task.cancel", task_id="t", idempotency_key="k").events
    assert room.room.keys.uses["p", "k"].answer().events == ()


def test_an_error_is_cut_short_only_in_a_room_with_no_space():
    room = Transcript(2, max_bytes=1000)
    for name in "tu":
        room.post("p", "task.announce", task_id=name, ack="auto")
    for _ in "tu":
        room.post("w", "task.fail", token=room.post("w", "task.claim").token, error="e" * 1000)
    assert [len(task.error) for task in room.room.tasks.values()] == [1000, 256]


def test_tokens_pass_the_naturals_only_with_the_last_stamps():
    room = Transcript(2)
    room.ts = 2**53 - 1
    last, past = (room.post("a", "lease.acquire", resources=[name]) for name in "xy")
    assert (last.token, past.token) == (2**53 - 1, 2**53)
    assert room.post("a", "lease.renew", token=last.token).ok
    assert room.post("a", "lease.renew", token=past.token).code == "malformed"
    assert room.post("a", "lease.release", in_reply_to=past.id).ok
    assert parse_time("2200-01-01T00:00:00Z") + 10**15 < 2**53


def test_the_slow_road_to_a_lines_members_takes_what_the_fast_one_does():
    random, taken = Random(1), 0
    whole = rb'{"a": [1.5e3,{"b":null},[]],"\u0061":"\n", "c":-0 ,"d":{"e":true,"f":{}}}'
    for _ in range(3000):
        at = random.randrange(len(whole))
        line = whole[:at] + bytes(random.sample(b'{}[]",:\\ 0.e-\t', 1)) + whole[at + 1 :]
        line = random.choice((line, whole[:at] + whole[at + 1 :], whole[:at] + b"}"))
        found = []
        for road in (json_members._split, json_members._scan):
            with suppress(msgspec.DecodeError):
                found.append(road(line))
        assert found in ([None], [found[-1]] * 2) and found != [None, None], line
        taken += len(found) == 2
    assert 300 < taken < 2700


def test_a_ranked_queue_agrees_with_sorting_and_stays_small():
    random, ranked, model = Random(1), PriorityQueue(), {"first": (-1, 0, "first")}
    ranked.put("first", -1)
    for turn in range(2000):
        # While "first" leads, what is moved or removed is buried in the heap.
        key = "first" if turn == 1000 else random.choice("abcdefgh")
        if key == "first" or random.random() < 0.3:
            ranked.discard(key)
            model.pop(key, None)
        else:
            model[key] = (random.randrange(9), random.randrange(3), key)
            ranked.put(key, *model[key][:2])
        assert ranked.heap[:1] == sorted(model.values())[:1]
        assert (len(ranked), sorted(ranked)) == (len(model), sorted(model.values()))
        assert len(ranked.heap) < 100


@pytest.mark.parametrize(
    ("body", "rest"),
    [
        (b'{"type":"note","n":1.0}', b'"type":"note","n":1.0}'),
        (b' {"type":\r\n"note"}\n', b'"type":  "note"  }'),
        (b'{"type":"note","id":1}', b'"raw":"eyJ0eXBlIjoibm90ZSIsImlkIjoxfQ=="}'),
        (b"{}", b'"raw":"e30="}'),
        (b"\xff\n", b'"raw":"/wo="}'),
    ],
)
def test_an_export_line_keeps_the_senders_text_and_size(body, rest):
    assert to_line(Entry(1, "a", 0, body)) == HEAD + rest
    assert len(from_line(HEAD + rest).body) == len(body)


def test_a_verdict_goes_last_on_a_line():
    entry = Entry(1, "a", 0, TICK)
    line = to_line(entry, judge(RoomState(), entry).verdict)
    assert line == HEAD + b'"type":"room.tick","verdict":{"id":"msg_1","ok":true,"code":"applied"}}'
    assert from_line(line) == entry


OPENING = Entry(1, "a", 7, b'{"type":"room.open","protocol":1,"room_id":"r"}')


def snapshot_with(new_body=None, **changes):
    room = RoomState()
    judge(room, OPENING)
    header, _, body = snapshot.dump(room, OPENING).partition(b"\n")
    if new_body is not None:
        body, changes = new_body, {"checksum": crc32(new_body)}
    return msgspec.json.encode(msgspec.json.decode(header) | changes) + b"\n" + body


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "header is damaged"),
        (snapshot_with(format=99), "format 99"),
        (snapshot_with(protocol=2), "protocol 2"),
        (snapshot_with(position=0), "names no entry"),
        (snapshot_with(position=2), "another log"),
        (snapshot_with(room_id="s"), "another room"),
        (snapshot_with()[:-1], "checksum"),
        (snapshot_with(b"{}"), "body is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_snapshot_is_refused(data, why):
    with pytest.raises(snapshot.BadSnapshot, match=why):
        snapshot.load(data, OPENING)


@pytest.mark.parametrize("change", [{"sender": "b"}, {"ts": 8}, {"body": TICK}])
def test_a_snapshot_fits_only_the_entry_it_was_taken_at(change):
    assert snapshot.load(snapshot_with(), OPENING).settings.room_id == "r"
    with pytest.raises(snapshot.BadSnapshot, match="another log"):
        snapshot.load(snapshot_with(), msgspec.structs.replace(OPENING, **change))


def test_the_packages_names_load_on_first_use():
    assert roomlog.protocol.__getattr__("Entry") is Entry
    with pytest.raises(AttributeError, match="has no attribute 'judge'"):
        roomlog.protocol.__getattr__("judge")


def test_a_line_with_its_verdict_in_the_middle_is_measured_without_spaces():
    line = HEAD + b'"verdict":{"ok":true},  "type":"room.tick"}'
    assert from_line(line).body == TICK


@pytest.mark.parametrize(
    ("body", "from_holder", "from_another"),
    [
        (TICK, True, True),
        (b'{"type":"note"}', True, True),
        (b'{"type":"lease.release"}', False, True),
        (b'{"type":"lease.revoke"}', False, False),
        (b'{"type":"lease.invented_later"}', False, False),
        (b"[", False, False),
    ],
)
def test_which_entries_are_known_to_end_no_lease(body, from_holder, from_another):
    assert is_harmless(body, from_holder=True) is from_holder
    assert is_harmless(body, from_holder=False) is from_another


def test_a_repeated_claim_gets_its_payload_again():
    room = Transcript()
    room.post("p", "task.announce", task_id="t", ack="auto", payload={"rows": [1, 2]})
    first = room.post("w", "task.claim", idempotency_key="k")
    again = room.post("w", "task.claim", idempotency_key="k")
    assert (again.duplicate, again.token, again.payload) == (True, first.token, {"rows": [1, 2]})


def test_a_deadline_is_overdue_from_its_instant():
    room = Transcript()
    assert not room.room.is_overdue(2**62)
    room.post("a", "lease.acquire", resources=["x"], lease_seconds=1)
    end = room.ts + 1_000_000
    assert (room.room.is_overdue(end - 1), room.room.is_overdue(end)) == (False, True)


def test_a_record_that_was_never_written_is_shown_at_version_0():
    shown = record_view(RoomState(), "absent")
    assert (shown.value, shown.version, shown.by) == (None, 0, None)


def test_pieces_join_to_the_bytes_of_one_encoding():
    numbers = Random(1).sample(range(2000), 2000)
    writer = PieceWriter()
    pieces = [*writer.sorted_array("numbers", numbers), writer.end()]
    assert b"".join(pieces) == msgspec.json.encode({"numbers": sorted(numbers)})
    assert max(piece.count(b",") for piece in pieces) <= PIECE_ITEMS
