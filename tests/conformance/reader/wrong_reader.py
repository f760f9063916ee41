"""Readers with one slip each. `wrong_reader.py SLIP` behaves like `roomlog replay`."""

import inspect
import sys
import textwrap
from pkgutil import resolve_name

# The rule that is broken, the function that breaks it, and the edit.
SLIPS = {
    "frozen-clock": ("J1", "rules:judge", "+= ts - room.ts", "= max(room.clock, ts)"),
    "late-expiry": ("J4", "rules:_judge_message", "time_left <= 0", "time_left < 0"),
    "borrowed-token": ("J5", "rules:_judge_message", " or lease.holder != sender", ""),
    "any-epoch": ("J6", "rules.coordinator:refuse_stale", " and message.epoch == epoch", ""),
    "repeating-tokens": (
        "L2",
        "rules.lease_table:grant",
        "max(room.last_token + 1, room.ts)",
        "room.ts",
    ),
    "no-folders": (
        "R2",
        "indexes.resources:PathIndex.overlapping",
        "if ancestor in at",
        "if False",
    ),
    "unfair-queue": ("R5", "rules.resources:blocker", "found is None and room.queue.size", "False"),
    "no-overtaking": ("R6", "rules.resources:_not_overtaken", " - _waiting_for(room, shown)", ""),
    "no-evidence": ("T6", "rules.attempts:complete", "if task.required_steps and", "if False and"),
    "no-late-refund": ("T16", "rules.attempts:keep_late", 'outcome == "lapsed"', 'outcome == ""'),
    "last-write-wins": ("P1", "rules.records:put", "message.version != version", "False"),
    "no-turns": ("C3", "rules.coordinator:heartbeat", "room.clock < turn", "False"),
    "second-vote": ("D2", "rules.decisions:vote", "sender in decision.votes", "False"),
    "any-quorum": ("B3", "rules.barriers:reach_deadline", ">= barrier.quorum", ">= 0"),
    "endless-replies": ("H2", "rules.hops:left_for", "room.hops[parent] - 1", "room.hops[parent]"),
}
# The same, for the mistakes that another language invites.
PITFALLS = {
    "stops-at-a-base-line": (
        "X3",
        "roomlog.bus.maintenance.exports:_read_line",
        "return None  #",
        "raise ValueError('expected the next id')  #",
    ),
    "inherited-limit": ("O1", "codec:_plain", "items()}", "items() if key != 'constructor'}"),
    "inherited-record": (
        "P1",
        "rules.records:put",
        "message.version != version",
        "message.version != version or message.key == 'constructor'",
    ),
    "expiry-in-a-double": (
        "J1",
        "state:RoomState.deadline_of",
        "parse_time(expires_at)",
        "int(float(parse_time(expires_at)))",
    ),
    "ids-as-text": ("R5", "rules.resources:serve_queue", "(unblocked)", "(unblocked, key=hex)"),
    "utf-16-length": (
        "E5",
        "codec:decode",
        "    return message",
        "    if len((message.task_id or '').encode('utf-16-le')) > 512:\n"
        "        raise InvalidMessage('too long')\n"
        "    return message",
    ),
    "utf-16-order": (
        "T14",
        "rules.interventions:retry",
        "message.results or ())",
        "message.results or (), key=lambda name: name.encode('utf-16-be'))",
    ),
}


def plant(slip, set_attribute=setattr):
    _, name, old, new = (SLIPS | PITFALLS)[slip]
    function = resolve_name(name if name.startswith("roomlog.") else f"roomlog.protocol.{name}")
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source, f"{name} has changed, so {slip} needs another edit"
    scope = dict(function.__globals__)
    exec(source.replace(old, new), scope)
    set_attribute(function, "__code__", scope[function.__name__].__code__)


if __name__ == "__main__":
    from roomlog.cli.main import main

    plant(sys.argv[1])
    sys.exit(main(["replay", "-", "--json"]))
