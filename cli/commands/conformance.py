"""`roomlog conformance`: check an implementation against the spec."""

import argparse
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from roomlog.bus.errors import RoomlogError
from roomlog.cli.common import DONE, FAILED, add_json_option, print_json, printable
from roomlog.conformance.reader.program import Program
from roomlog.conformance.reader.runner import check, generated_cases, select, vector_cases
from roomlog.conformance.reader.vectors import specs_folder
from roomlog.conformance.report import Report, Result
from roomlog.protocol.versions import PROTOCOLS

if TYPE_CHECKING:
    from roomlog.conformance.agent.gateway_room import Serve

PROGRESS_SECONDS = 10.0


def configure_conformance(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--command",
        metavar="CMD",
        help="a program that behaves like `roomlog replay - --json` (default: roomlog itself)",
    )
    subject.add_argument(
        "--agent",
        metavar="CMD",
        help="a live agent that speaks JSON lines: play the other members and judge its conduct",
    )
    subject.add_argument(
        "--where", action="store_true", help="print the folder of the spec, schema and vectors"
    )
    parser.add_argument(
        "--gateway",
        action="store_true",
        help="with --agent, give it a real gateway to talk to in place of JSON lines",
    )
    parser.add_argument(
        "--protocol",
        type=int,
        choices=PROTOCOLS,
        default=1,
        help="the protocol to check on; a reader of 2 also reads 1 (default: 1)",
    )
    parser.add_argument(
        "--only",
        metavar="WHAT",
        action="append",
        help="only checks with this rule (T4), group (leases) or words in the name; repeatable",
    )
    _add_number(parser, "--logs", 20, 0, 1000, "generated logs to compare on")
    _add_number(parser, "--length", 500, 1, 100_000, "entries in each generated log")
    _add_number(parser, "--seed", 1, 0, 2**53, "the first generated log's seed")
    _add_number(parser, "--jobs", min(os.cpu_count() or 1, 8), 1, 256, "copies to run at once")
    parser.add_argument(
        "--timeout-seconds",
        metavar="S",
        type=_between(float, 0.001, 86_400),
        default=30.0,
        help="how long the program may be silent (default: 30)",
    )
    parser.add_argument(
        "--lease-seconds",
        metavar="S",
        type=_between(float, 1, 60),
        default=3.0,
        help="with --agent, the short lease that sets the pace; raise it if slow (default: 3)",
    )
    parser.add_argument("--junit", metavar="FILE", type=Path, help="also write a JUnit XML report")
    parser.add_argument("--save", metavar="DIR", type=Path, help="keep each failing input here")
    add_json_option(parser)
    parser.epilog = (
        "CMD is split into words as a shell would, but no shell runs it.\n"
        "Exit codes: 0 every check passed, 1 some did not, 2 wrong usage.\n\n"
        "examples:\n"
        "  roomlog conformance\n"
        "  roomlog conformance --command './my-reader --stdin' --junit conformance.xml\n"
        "  roomlog conformance --command './my-reader --stdin' --only R5 --save failures\n"
        "  roomlog conformance --command './my-reader --stdin' --protocol 2\n"
        "  roomlog conformance --agent './my-agent' --only worker\n"
        "  roomlog conformance --agent 'node agent.js' --gateway --protocol 2 --jobs 8"
    )


def run_conformance(args: argparse.Namespace) -> int:
    if args.where:
        print(specs_folder())
        return DONE
    if args.gateway and args.agent is None:
        raise ValueError("--gateway is for a live agent: add --agent CMD")
    if args.junit is not None:
        _check_report_path(args.junit)
    report = _check_reader(args) if args.agent is None else _check_agent(args)
    if args.json:
        print_json(report.as_json())
    else:
        print("\n".join(report.as_lines()))
    if args.junit is not None:
        args.junit.write_bytes(report.as_junit())
    return DONE if report.ok else FAILED


def _check_reader(args: argparse.Namespace) -> Report:
    program = None if args.command is None else Program(_words(args.command), args.timeout_seconds)
    seeds = range(args.seed, args.seed + args.logs)
    if args.save is not None and args.save.exists() and not args.save.is_dir():
        raise ValueError(f"--save needs a folder, and {args.save} is a file")
    show, done, failed = _progress(), 0, 0

    def show_progress(result: Result) -> None:
        nonlocal done, failed
        done, failed = done + 1, failed + (result.status != "passed")
        show(f"{done}/{len(cases)} checked, {failed} not passed: {printable(result.group)}")

    try:
        cases = [*vector_cases(args.protocol)]
        for number, case in enumerate(generated_cases(seeds, args.length, args.protocol), 1):
            cases.append(case)
            show(f"{number}/{args.logs} logs generated")
        if args.only:
            cases = select(cases, args.only)
        if args.save is not None:
            args.save.mkdir(parents=True, exist_ok=True)
        results = check(cases, program, jobs=args.jobs, save_in=args.save, on_result=show_progress)
    finally:
        _set_status_line("")
    return Report(args.command or "roomlog", results, args.protocol)


def _check_agent(args: argparse.Namespace) -> Report:
    import asyncio

    from roomlog.conformance.agent.cases import CHECKS
    from roomlog.conformance.agent.check import choose
    from roomlog.conformance.agent.runner import check_agent, program

    if args.save is not None:
        raise ValueError("--save is for readers; with --agent, --json shows each failure's lines")
    checks = choose(CHECKS, args.only or (), args.protocol, args.gateway)
    done: list[Result] = []
    received: list[int] = []  # signals

    def show_progress(result: Result) -> None:
        done.append(result)
        _set_status_line(f"{len(done)}/{len(checks)} {result.name}")

    checking = check_agent(
        checks,
        program(_words(args.agent)),
        serve=_load_gateway() if args.gateway else None,
        protocol=args.protocol,
        lease_seconds=args.lease_seconds,
        timeout_seconds=args.timeout_seconds,
        jobs=args.jobs,
        on_result=show_progress,
    )

    async def until_terminated() -> list[Result]:
        """The agents have sessions of their own, so they would outlive a kit that just died."""
        task = asyncio.create_task(checking)

        def end(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
                asyncio.get_running_loop().add_signal_handler(number, end, number)
        return await task

    try:
        return Report(args.agent, asyncio.run(until_terminated()), args.protocol)
    except asyncio.CancelledError:
        raise SystemExit(128 + received[0]) from None
    finally:
        _set_status_line("")


def _load_gateway() -> "Serve":
    import logging

    try:
        from roomlog.gateway.for_conformance import serve
    except ModuleNotFoundError as error:
        raise RoomlogError(
            f"--gateway needs {error.name}: install roomlog with its [gateway] extra"
        ) from None
    logging.getLogger("roomlog.gateway").setLevel(logging.ERROR)  # it warns of the kit's faults
    return serve


def _progress() -> Callable[[str], None]:
    """On a terminal, one line that changes. Elsewhere, as in CI, a new line now and then."""
    shown = time.monotonic()

    def show(text: str) -> None:
        nonlocal shown
        if sys.stderr.isatty():
            _set_status_line(text)
        elif time.monotonic() - shown >= PROGRESS_SECONDS:
            print(text, file=sys.stderr, flush=True)
            shown = time.monotonic()

    return show


def _set_status_line(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ValueError(f"cannot split {command!r} into words: {str(error).lower()}") from None
    if not words:
        raise ValueError("the command is empty")
    return words


def _check_report_path(path: Path) -> None:
    """Before the run, so that a slip does not cost minutes."""
    if path.is_dir():
        raise ValueError(f"--junit needs a file, and {path} is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


def _add_number(
    parser: argparse.ArgumentParser, flag: str, default: int, low: int, high: int, what: str
) -> None:
    kind = _between(int, low, high)
    text = f"{what} (default: {default})"
    parser.add_argument(flag, metavar="N", type=kind, default=default, help=text)


def _between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (number := kind(text)) <= high:
                return number
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {low} to {high}")

    return parse
