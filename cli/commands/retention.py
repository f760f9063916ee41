"""`roomlog retention`: show or set how much of its history a room keeps."""

import argparse
import os
import re
from collections.abc import Mapping

import msgspec

from roomlog.bus.connect import open_log
from roomlog.bus.errors import RoomlogError
from roomlog.bus.maintenance import retention
from roomlog.bus.maintenance.doctor_report import size
from roomlog.bus.maintenance.forecast import retention_finding
from roomlog.bus.maintenance.retention import LEAST_BYTES, LEAST_SECONDS, SETTING_KEY, Retention
from roomlog.bus.reader import Reader
from roomlog.bus.stored import StoredLog
from roomlog.cli.common import DONE, add_json_option, add_room_options, print_json, printable

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "": 1}
_BYTES = {"": 1, "mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def _amount(text: str, units: Mapping[str, int], least: int, advice: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]*)", text.lower())
    if not found or (amount := int(float(found[1]) * units.get(found[2], 0))) < least:
        raise argparse.ArgumentTypeError(f"{text!r} will not do: give {advice}")
    return amount


def configure_retention(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-age",
        type=lambda text: _amount(text, _SECONDS, LEAST_SECONDS, "10m or more, as in 12h or 30d"),
        metavar="AGE",
        help="drop entries older than this, as in 12h or 30d",
    )
    parser.add_argument(
        "--max-size",
        type=lambda text: _amount(text, _BYTES, LEAST_BYTES, "1MiB or more, as in 500MB or 2GiB"),
        metavar="SIZE",
        help="drop the oldest entries beyond this size, as in 500MB or 2GiB",
    )
    fate = parser.add_mutually_exclusive_group()
    fate.add_argument("--archive", metavar="FOLDER", help="write entries here before they go")
    fate.add_argument("--discard", action="store_true", help="let them go for good")
    fate.add_argument("--off", action="store_true", help="keep everything, which is the default")
    add_room_options(parser)
    add_json_option(parser)
    parser.epilog = (
        "The setting is stored in the room, and its members and gateways compact it from then on.\n"
        "The room's state does not change. With no option, this shows the setting.\n\n"
        "examples:\n  roomlog retention --max-age 30d --archive /srv/archive\n"
        "  roomlog retention --max-size 2GiB --discard"
    )


def _wanted(args: argparse.Namespace) -> Retention | None:
    bounded, fated = bool(args.max_age or args.max_size), bool(args.archive or args.discard)
    if bounded != fated:
        raise ValueError("give --max-age or --max-size, together with --archive or --discard")
    if not bounded:
        return None
    archive = os.path.abspath(args.archive) if args.archive else None
    if archive and not os.path.isdir(archive):
        raise ValueError(f"there is no folder {archive}: make it first")
    wanted = msgspec.to_builtins(Retention(args.max_age, args.max_size, archive))
    return msgspec.convert(wanted, Retention)


async def run_retention(args: argparse.Namespace) -> int:
    wanted, dropped = _wanted(args), None
    async with await open_log(args.url, args.room, create=False) as log, Reader(log) as reader:
        if wanted or (args.off and SETTING_KEY in reader.state.records):
            if not reader.state.position:  # its first entry must be the one that opens it
                raise ValueError(f"room {args.room} is empty: set this once an agent has joined")
            version = retention.version_of(reader.state, SETTING_KEY)
            verdict = await retention.put(reader, args.agent, SETTING_KEY, wanted, version)
            if not verdict.ok:
                raise RoomlogError(f"the room refused the setting: {verdict.detail}")
            if isinstance(log, StoredLog):
                dropped = await retention.enforce(reader, args.agent)
        setting = retention.setting_of(reader.state)
        if setting is None and (finding := retention_finding(args.room, reader.state)):
            raise ValueError(f"{finding.detail}: set it again, or give --off")
    if args.json:
        print_json({"room": args.room, "retention": setting, "dropped": dropped or 0})
    else:
        went = f"; {dropped:,} went just now" if dropped else ""
        print(printable(f"room {args.room} keeps {_describe(setting)}{went}"))
    return DONE


def _describe(setting: Retention | None) -> str:
    if setting is None:
        return "everything"
    bounds = []
    if age := setting.max_age_seconds:
        unit = next((unit for unit, length in _SECONDS.items() if not age % length), "s")
        bounds.append(f"for {age / _SECONDS[unit]:g}{unit}")
    if setting.max_bytes:
        bounds.append(f"up to {size(setting.max_bytes)}")
    fate = f"archives the rest in {setting.archive}" if setting.archive else "discards the rest"
    return f"entries {' and '.join(bounds)}, and {fate}"
