"""`roomlog add`: announce one task, or a file of them."""

import argparse
import asyncio
import os
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from datetime import datetime

from roomlog.agents.errors import Refused
from roomlog.agents.values import resource_names
from roomlog.bus.errors import LogUnreachable
from roomlog.bus.opening import decode_to_send
from roomlog.cli.commands.wait import await_all
from roomlog.cli.common import (
    DONE,
    REFUSED,
    add_json_option,
    add_room_options,
    add_wait_options,
    complain,
    positive,
    print_json,
    print_text,
)
from roomlog.cli.connecting import reader_of, speaking
from roomlog.cli.describe import listed
from roomlog.cli.inputs import WrongEncoding, checked, file_label, payload_of, read_text
from roomlog.cli.lookup import did_you_mean
from roomlog.cli.progress import Progress
from roomlog.cli.task_file import Announcement, Fields, Layout, read_tasks
from roomlog.protocol.codec import InvalidMessage, encode
from roomlog.protocol.messages import MAX_PRIORITY
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Verdict

_IN_FLIGHT = 64
_FILE_OPTIONS = ("format", "payloads", "id_column", "delimiter", "skip_lines", "encoding")
_TABLES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}


def configure_add(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("payload", nargs="?", metavar="PAYLOAD", help="JSON or plain text; - for standard input")
    add("--file", help="a task a line, a JSON array, CSV or TSV; - for standard input")
    add("--format", choices=("lines", "csv", "tsv"), help="of the file (default: by its name)")
    add("--payloads", action="store_true", help="each line is a payload, even with a `task_id`")
    add("--id-column", metavar="NAME", help="each record is a payload, and this column its id")
    add("--delimiter", metavar="CHAR", help="between a table's cells (default: as in its header)")
    add("--skip-lines", type=positive, metavar="N", help="ignore a title above the file's data")
    add("--encoding", metavar="NAME", help="of the file, such as cp1252 (default: UTF-8)")
    add("--text", action="store_true", help="take payloads as text, even if they look like JSON")
    add("--id", help="makes adding it again harmless; a file's tasks become ID-1, ID-2, ...")
    add("--name", help="only a worker with this name takes it")
    add("--priority", type=_priority, metavar="N", help="higher goes first (default: 0)")
    add("--start-at", type=_time, metavar="TIME", help="not before, such as 2030-01-31T09:00Z")
    for flag, name, text in (
        ("--capability", "NAME", "only a worker that offers this may take it"),
        ("--depends-on", "ID", "start only once this task has completed"),
        ("--after", "ID", "start only once this task has ended, even in failure"),
        ("--resource", "NAME", "lease this along with the task"),
        ("--required-step", "NAME", "it cannot complete until this step has succeeded"),
    ):
        add(flag, action="append", metavar=name, help=f"{text}; may repeat")
    add("--max-attempts", type=positive, metavar="N", help="before it is dead (default: 3)")
    add_wait_options(parser, "for the results, and print them instead of the ids")
    add_room_options(parser)
    add_json_option(parser)
    parser.epilog = (
        "In a file, an object with `task_id` or `payload` is a whole task, with the fields of\n"
        "task.announce. Any other line is a payload. One invalid line stops them all.\n"
        "In CSV and TSV the first line names the columns, and each record is a payload.\n\n"
        "examples:\n  roomlog add report.pdf --id report\n  ls *.log | roomlog add --file -"
    )


def _priority(text: str) -> int:
    with suppress(ValueError):
        if abs(int(text)) <= MAX_PRIORITY:
            return int(text)
    wanted = f"a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"
    raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")


def _time(text: str) -> str:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time like 2030-01-31T09:00Z") from None
    if moment.tzinfo is None:
        advice = "end it with Z for UTC, or with an offset such as +01:00"
        raise argparse.ArgumentTypeError(f"{text!r} has no time zone: {advice}")
    return moment.isoformat()


def run_add(args: argparse.Namespace) -> Awaitable[int]:
    if (args.payload is None) == (args.file is None) and (args.file or args.id is None):
        raise ValueError("give either a PAYLOAD or --file FILE")
    shared = {
        "type": "task.announce",
        "ack": "auto",
        "capabilities": args.capability,
        "depends_on": args.depends_on,
        "resources": args.resource and resource_names(args.resource),
        "required_steps": args.required_step,
        "max_attempts": args.max_attempts,
        "name": args.name,
        "priority": args.priority,
        "start_at": args.start_at,
        "after": args.after,
    }
    checked(shared | {"task_id": "t" if args.id is None else args.id})
    if args.file is None:
        if given := [name for name in _FILE_OPTIONS if getattr(args, name)]:
            raise ValueError(f"--{given[0].replace('_', '-')} goes with --file")
        return _add(args, [Announcement("", checked(shared | _one(args)))])

    def defaults(number: int) -> Fields:
        return shared | {"task_id": f"{args.id}-{number}" if args.id else _new_id()}

    layout = _layout(args)
    try:
        text = read_text(args.file, args.encoding)
    except WrongEncoding as error:
        raise ValueError(f"{error}, or name its --encoding (Excel's is often cp1252)") from None
    return _add(args, read_tasks(text, file_label(args.file), defaults, layout))


def _layout(args: argparse.Namespace) -> Layout:
    delimiter = "\t" if args.delimiter == r"\t" else args.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"--delimiter is {delimiter!r}; it must be one character, such as ';'")
    by_name = _TABLES.get(os.path.splitext(args.file)[1].lower(), "lines")
    kind = args.format or ("csv" if delimiter else "lines" if args.text else by_name)
    prefix = f"{args.id}-" if args.id else ""
    skip = args.skip_lines or 0
    return Layout(kind, args.text, args.payloads, args.id_column, prefix, delimiter, skip)


def _new_id() -> str:
    return f"t-{os.urandom(8).hex()}"


def _one(args: argparse.Namespace) -> Fields:
    return {"task_id": args.id or _new_id(), "payload": payload_of(args.payload, args.text)}


async def _add(args: argparse.Namespace, tasks: list[Announcement]) -> int:
    if not tasks:
        complain(f"{file_label(args.file)} holds no tasks, so none was added")
        return DONE
    added: list[str] = []
    differs: set[str] = set()
    refused = repeats = 0
    async with speaking(args, create=True) as room:
        if reader_of(room).state.protocol == 1:
            _check_protocol_1(tasks)
        with Progress(lambda: f"added {len(added):,} of {len(tasks):,}") as progress:
            for batch in _batches(tasks):
                posts = (room.post(task.fields) for task in batch)
                answers = await asyncio.gather(*posts, return_exceptions=True)
                progress.wipe()
                for task, verdict in zip(batch, answers, strict=True):
                    if isinstance(verdict, BaseException):
                        raise _stopped_at(task, verdict)
                    if verdict.ok:
                        added.append(task.id)
                        repeats += not _is_new(verdict)
                        differs.update(verdict.differs)
                    else:
                        refused += 1
                        complain(_refusal(task, verdict, reader_of(room).state))
                    if args.wait_seconds is None or not verdict.ok:
                        _print(task, verdict, args.json)
        if repeats and not args.json:
            other = f"; not changed: {listed(sorted(differs), 9)}" if differs else ""
            complain(f"already there, and left alone: {repeats:,} of {len(tasks):,}{other}")
        if args.wait_seconds is not None and not refused:
            return await await_all(room, [("task", name) for name in added], args)
    return REFUSED if refused else DONE


def _check_protocol_1(tasks: list[Announcement]) -> None:
    """So that a file is never half added."""
    for task in tasks:
        try:
            decode_to_send(encode(task.fields), 1)
        except InvalidMessage as error:
            raise ValueError(f"{task.where and task.where + ': '}{error}") from None


def _batches(tasks: list[Announcement]) -> Iterator[list[Announcement]]:
    """A resend can reorder a batch, so a task never shares one with what it depends on."""
    batch: list[Announcement] = []
    for task in tasks:
        if len(batch) == _IN_FLIGHT or any(each.id in task.depends_on for each in batch):
            yield batch
            batch = []
        batch.append(task)
    yield batch


def _is_new(verdict: Verdict) -> bool:
    events = [event for event in verdict.events if event.task_id == verdict.task_id]
    return len(events) == 1


def _stopped_at(task: Announcement, error: BaseException) -> BaseException:
    if not isinstance(error, LogUnreachable):
        return error
    return type(error)(f"stopped at {task.where or task.id}: {error}")


def _refusal(task: Announcement, verdict: Verdict, state: RoomState) -> str:
    hint = did_you_mean(verdict.missing[0], state.tasks) if verdict.missing else ""
    return f"{task.where and task.where + ': '}{Refused(verdict)}{hint}"


def _print(task: Announcement, verdict: Verdict, as_json: bool) -> None:
    if as_json:
        outcome = {"task_id": task.id, "ok": verdict.ok, "code": verdict.code}
        print_json(outcome | {"state": verdict.state, "new": verdict.ok and _is_new(verdict)})
    elif verdict.ok:
        print_text(task.id)
