"""`roomlog export` and `roomlog import`: a room as a file, and back."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from itertools import chain
from tempfile import TemporaryFile
from typing import cast

from roomlog.bus.connect import open_log
from roomlog.bus.errors import RoomlogError
from roomlog.bus.history import CompactionBase
from roomlog.bus.maintenance.exports import CUT_SHORT, export, read_export
from roomlog.bus.maintenance.value_lines import ImportedValues
from roomlog.bus.values import refs_in, refs_in_body
from roomlog.cli.commands.replay import open_export
from roomlog.cli.common import (
    DONE,
    add_json_option,
    add_room_options,
    complain,
    print_json,
    print_json_line,
)
from roomlog.protocol.entry import Entry, message_id, position_of
from roomlog.protocol.messages import Ref


def configure_export(parser: argparse.ArgumentParser) -> None:
    add_room_options(parser, agent=False)
    parser.add_argument("--after", metavar="ID", help="only the entries after this one")
    parser.add_argument("--json", action="store_true", help="changes nothing: an export is JSON")
    parser.epilog = (
        "A compacted room's export starts with a snapshot of what was trimmed.\n\n"
        "example:\n  roomlog export --room release > release.jsonl"
    )


async def run_export(args: argparse.Namespace) -> int:
    after = None if args.after is None else position_of(args.after)
    async with await open_log(args.url, args.room, create=False) as log:
        begun = False
        try:
            async for lines in export(log, after):
                begun = True
                for text in lines if sys.stdout.isatty() else [b"\n".join(lines)]:
                    print_json_line(text)
        except (RoomlogError, asyncio.CancelledError):
            if begun:
                print_json_line(CUT_SHORT)
            raise
    return DONE


def configure_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an export, or - for standard input")
    add_room_options(parser, agent=False)
    add_json_option(parser)
    parser.epilog = (
        "Ids, senders, times and verdicts stay the same. The room must be new or empty, and\n"
        "appears only once all of it is stored.\n\n"
        "example:\n  roomlog import release.jsonl --room release --url nats://127.0.0.1:4222"
    )


async def run_import(args: argparse.Namespace) -> int:
    from roomlog.bus.maintenance.admin import import_entries

    with open_export(args.file) as (file, name), TemporaryFile() as spare:
        values = ImportedValues(spare)
        items = read_export(file, name, values.add)
        first, base = next(items, None), None
        if first is None:
            raise ValueError(f"{name} holds no entries")
        named: set[Ref] = set()
        if isinstance(first, CompactionBase):
            named.update(refs_in(first.state()))
            base = first.entry.position, first.snapshot
            first = first.entry
        entries = _noting_refs(chain([first], (cast(Entry, item) for item in items)), named)
        last = await import_entries(args.url, args.room, entries, base=base, values=values)
    if lacking := sum(ref not in values for ref in named):
        complain(
            f"{name} lacks {lacking:,} of the large values that it names: keep the original room, "
            "and export it with this release, since 0.1.0 leaves them out; "
            "`roomlog doctor` lists what needs them"
        )
    count = last - first.position + 1
    if args.json:
        print_json(
            {"room": args.room, "entries": count, "first": first.id, "last": message_id(last)}
        )
    else:
        print(f"imported {first.id} to {message_id(last)} into room {args.room} ({count:,} in all)")
    return DONE


def _noting_refs(entries: Iterator[Entry], named: set[Ref]) -> Iterator[Entry]:
    for entry in entries:
        named.update(refs_in_body(entry.body))
        yield entry
