"""`roomlog lock`: `flock` for a room."""

import argparse
import asyncio
import errno
import os
import signal
from contextlib import AsyncExitStack

from roomlog.agents.errors import LeaseLost, Refused
from roomlog.agents.internal import inherit_leases
from roomlog.agents.room import Room
from roomlog.agents.values import compose, resource_names
from roomlog.cli.child.run import (
    CannotRun,
    SupervisedCommand,
    environment,
    leases_around,
    wrapped_command,
)
from roomlog.cli.child.signals import Signals, die_of_interrupt
from roomlog.cli.common import (
    REFUSED,
    add_room_options,
    add_wait_options,
    add_wrapped_command,
    complain,
    natural,
    seconds,
)
from roomlog.cli.connecting import reader_of, speaking
from roomlog.cli.describe import listed, shorten
from roomlog.cli.explain.base import holding_line
from roomlog.cli.inputs import checked
from roomlog.cli.lookup import resource_named
from roomlog.cli.progress import Progress
from roomlog.protocol.messages import DEFAULT_LEASE_SECONDS, LeaseAcquire
from roomlog.protocol.rules.resources import blocker

_PASSED_ON = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT),
    *(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
)
_EXAMPLE = "roomlog lock db/main --wait -- ./migrate.sh"


def configure_lock(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RESOURCE... [OPTIONS] -- COMMAND [ARG...]"
    parser.add_argument("resources", nargs="+", metavar="RESOURCE", help="src covers src/a.py")
    parser.add_argument(
        "--lease-seconds",
        type=seconds,
        default=DEFAULT_LEASE_SECONDS,
        metavar="S",
        help="how long the lease outlives a crash; it renews itself (default: 30)",
    )
    add_wait_options(parser, "in the queue if it is held (default: exit 3 at once)")
    parser.add_argument(
        "--shared",
        dest="mode",
        action="store_const",
        const="shared",
        default="exclusive",
        help="let other --shared holders in too; a reader gets no ROOMLOG_FENCE_TOKEN",
    )
    parser.add_argument("--note", help="shown to others (default: the program, pid and host)")
    parser.add_argument(
        "--held-exit-code", type=natural, default=REFUSED, metavar="N", help="instead of 3"
    )
    add_room_options(parser)
    add_wrapped_command(parser)
    parser.epilog = (
        "The command gets this terminal, these signals and ROOMLOG_FENCE_TOKEN, and its exit code\n"
        "is passed on. If the lease is lost, the command and its children are stopped and the\n"
        f"exit code is 1.\n\nexample:\n  {_EXAMPLE}"
    )


def run_lock(args: argparse.Namespace) -> int:
    try:
        lock = _Lock(args, wrapped_command(args, _EXAMPLE))
        code = asyncio.run(lock.run(Signals(_PASSED_ON)))
    except CannotRun as error:
        complain(str(error))
        return 127 if error.errno == errno.ENOENT else 126
    if code == -signal.SIGINT and lock.interrupt_typed:
        die_of_interrupt()
    return code if code >= 0 else 128 - code


class _Lock:
    """One `roomlog lock`: it waits for the lease, and runs the command only while that is held."""

    def __init__(self, args: argparse.Namespace, command: list[str]) -> None:
        if "" in args.resources:  # an unset variable, which must not lock the whole room
            raise ValueError("a resource's name is empty; `.` names everything")
        if args.held_exit_code > 255:
            raise ValueError("--held-exit-code must be from 0 to 255")
        where = f"pid {os.getpid()} on {os.uname().nodename}"
        program = shorten(os.path.basename(command[0]))
        self._note = f"{program}, {where}" if args.note is None else args.note
        names = resource_names(args.resources)
        checked(compose(LeaseAcquire, resources=tuple(names), note=self._note))
        self._args, self._command = args, command
        self._running: SupervisedCommand | None = None
        self._given_up_on = 0
        self._interrupted = asyncio.Event()
        self.interrupt_typed = False

    async def run(self, signals: Signals) -> int:
        """The exit code, or minus the signal that ended the command or the wait."""
        self._task = asyncio.create_task(self._hold())
        signals.deliver(self._on_signal)
        try:
            code = await self._task
        except asyncio.CancelledError:
            return -self._given_up_on
        except Refused as refusal:
            if refusal.code != "held":
                raise
            waited = self._args.wait_seconds
            hint = f"gave up after {waited:g} s" if waited else "wait with --wait or --wait-seconds"
            complain(f"{refusal.verdict.detail}; {hint}")
            return int(self._args.held_exit_code)
        if code == -signal.SIGINT and not self._interrupted.is_set() and signal.SIGINT in signals:
            # A Ctrl-C may still be on its way to `_on_signal`. If so, it arrives before this one.
            os.kill(os.getpid(), signal.SIGINT)
            await self._interrupted.wait()
        return code

    def _on_signal(self, number: int, typed: bool) -> None:
        if number == signal.SIGINT:
            self.interrupt_typed |= typed
            self._interrupted.set()
        if self._running is None:
            if not self._given_up_on:
                self._given_up_on = number
                self._task.cancel()
        elif not (typed and self._running.started):
            self._running.signal(number)

    async def _hold(self) -> int:
        args, code = self._args, None
        try:
            async with speaking(args, create=True) as room, AsyncExitStack() as stack:
                request = room.lease(
                    *args.resources,
                    mode=args.mode,
                    lease_seconds=args.lease_seconds,
                    wait_seconds=args.wait_seconds or 0,
                    note=self._note,
                )
                inherit_leases(request, leases_around(args))
                with Progress(lambda: self._waiting_for(room)):
                    lease = await stack.enter_async_context(request)
                self._running = SupervisedCommand(
                    self._command, lease, environment(args, lease), foreground=True
                )
                async with self._running:
                    code = await self._running.wait()
        except LeaseLost as error:
            if self._running is None:
                fate = "was not run"
            else:
                fate = "was stopped" if code is None else f"had just ended, with exit code {code}"
            raise LeaseLost(f"{error}; {self._command[0]} {fate}") from None
        return code

    def _waiting_for(self, room: Room) -> str:
        reader, names = reader_of(room), tuple(map(resource_named, self._args.resources))
        ahead = blocker(reader.state, names, self._args.mode)
        if ahead is None or ahead.note == self._note:
            return f"waiting for {listed(names)}"
        return f"waiting: {holding_line(ahead, reader.now())}"
