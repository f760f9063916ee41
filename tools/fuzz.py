"""Coverage-guided fuzzing of the codec and the rules. Needs `pip install atheris`.

    python tools/fuzz.py --seconds 300          every target, sharing the time
    python tools/fuzz.py codec --replay FILE    run one target on a saved failure

Inputs that found new code, and failures, are kept in .cache/fuzz.
"""

import argparse
import json
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from random import Random

from roomlog.protocol import codec, export_format, snapshot
from roomlog.protocol.entry import Entry
from roomlog.protocol.rules import UnsupportedProtocol, judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.views import room_view
from roomlog.simulator.hostile import GARBAGE, START, hostile_entries, hostile_log
from roomlog.simulator.walk.oracle import audit

KEPT = Path(__file__).parent.parent / ".cache" / "fuzz"
BUSY_SEED = 3
PROTOCOLS = (1, 2)


def outcome(body: bytes, protocol: int = 2) -> object:
    try:
        return codec.decode(body, protocol)
    except codec.InvalidMessage as error:
        return error.code


def fuzz_codec(data: bytes) -> None:
    """Bytes as a body and as an export line. Neither respelling nor exporting changes a message."""
    with suppress(ValueError):
        export_format.from_line(data)
    entry = Entry(1, "a", START, data)
    with suppress(UnsupportedProtocol):
        codec.encode(judge(RoomState(), entry).verdict)
    exported = export_format.from_line(export_format.to_line(entry)).body
    for protocol in PROTOCOLS:
        message = outcome(data, protocol)
        assert outcome(exported, protocol) == message
        if not isinstance(message, str):
            # The standard library is a second opinion, and the null forces the codec's slow road.
            fields = json.loads(data)
            assert outcome(json.dumps({"phase": None, **fields}).encode(), protocol) == message
            assert outcome(codec.encode(message), protocol) == message


@cache
def busy_room(protocol: int) -> tuple[bytes, Entry]:
    room, log = RoomState(), hostile_log(BUSY_SEED, 150, protocol=protocol)
    for entry in log:
        judge(room, entry)
    return snapshot.dump(room, log[-1]), log[-1]


def fuzz_bodies(data: bytes) -> None:
    """A byte for a busy room's protocol, then lines: a byte for the sender and time, and a body."""
    saved, last = busy_room(PROTOCOLS[sum(data[:1]) % 2])
    room = snapshot.load(saved, last)
    for line in filter(None, data[1:].split(b"\n")):
        ts = room.ts + (0, 1, 10**6, 3 * 10**6, 10**8, 10**11, -(10**6), 10**4)[line[0] >> 2 & 7]
        last = Entry(room.position + 1, "abcd"[line[0] & 3], ts, line[1:])
        codec.encode(judge(room, last).verdict)
    check_snapshot(room, last)


class Steered(Random):
    """Takes its choices from the fuzzer's bytes."""

    def __init__(self, data: bytes) -> None:
        super().__init__(0)
        self.unread = list(reversed(data))

    def random(self) -> float:
        return self.unread.pop() / 256 if self.unread else super().random()

    def getrandbits(self, bits: int) -> int:
        if self.unread and bits <= 8:
            return self.unread.pop() % (1 << bits)
        return super().getrandbits(bits)


def fuzz_logs(data: bytes) -> None:
    """The bytes steer the hostile generator, and the auditor checks every verdict."""
    random = Steered(data)
    protocol, upgrade_at = random.choice(((1, None), (1, 30), (2, None), (2, None)))
    entries = hostile_entries(random, protocol=protocol, upgrade_at=upgrade_at)
    audit(takewhile(lambda _: random.unread, entries))


def check_snapshot(room: RoomState, last: Entry) -> None:
    saved = snapshot.dump(room, last)
    restored = snapshot.load(saved, last)
    assert snapshot.dump(restored, last) == saved
    assert codec.encode(room_view(restored)) == codec.encode(room_view(room))


TARGETS = {"codec": fuzz_codec, "bodies": fuzz_bodies, "logs": fuzz_logs}


def first_bodies(protocol: int) -> list[bytes]:
    tail = hostile_log(BUSY_SEED, 600, protocol=protocol)[150:]
    lines = [bytes([64 + ("abcd" + e.sender).index(e.sender[:1]) % 4]) + e.body for e in tail]
    room = bytes([PROTOCOLS.index(protocol)])
    return [room + b"\n".join(lines[start : start + 6]) for start in range(0, len(lines), 6)]


def first_inputs(target: str) -> list[bytes]:
    if target == "logs":
        return [Random(seed).randbytes(2000) for seed in range(20)]
    if target == "bodies":
        return [data for protocol in PROTOCOLS for data in first_bodies(protocol)]
    logs = [hostile_log(seed, 30, protocol=PROTOCOLS[seed % 2]) for seed in range(20)]
    entries = [entry for log in logs for entry in log]
    return [*GARBAGE, *(entry.body for entry in entries), *map(export_format.to_line, entries[:20])]


def run(target: str, seconds: int) -> None:
    """Never returns: libFuzzer ends the process."""
    import atheris

    corpus = KEPT / target
    corpus.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(first_inputs(target)):
        (corpus / f"first-{number}").write_bytes(data)
    atheris.instrument_all()
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={KEPT}/{target}-", "-max_len=4096"]
    atheris.Setup([sys.argv[0], *flags, "-print_final_stats=1", str(corpus)], TARGETS[target])
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--replay", type=argparse.FileType("rb"), metavar="FILE")
    options = parser.parse_args()
    if options.seconds < len(TARGETS):
        parser.error(f"--seconds must be {len(TARGETS)} or more")
    if options.replay:
        if options.target is None:
            parser.error("--replay needs a target")
        TARGETS[options.target](options.replay.read())
    elif find_spec("atheris") is None:
        parser.error("this needs atheris: pip install atheris")
    elif options.target:
        run(options.target, options.seconds)
    else:
        share = str(max(len(TARGETS), options.seconds // len(TARGETS)))
        for target in TARGETS:
            if subprocess.call([sys.executable, __file__, target, "--seconds", share]):
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
