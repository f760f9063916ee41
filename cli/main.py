"""The `roomlog` command. Only the chosen command's module is imported: hooks start cold."""

import argparse
import io
import os
import sys
from typing import NoReturn

from roomlog.bus.systems import require_posix
from roomlog.cli.common import USAGE, complain, exit_code_of

# Each command's module defines `configure_NAME(parser)` and `run_NAME(args)`. The second returns
# the exit code, and may be a coroutine.
COMMANDS: dict[str, dict[str, tuple[str, str]]] = {
    "Start here": {
        "demo": ("demo", "watch real processes share a job and survive each other's deaths"),
        "status": ("status", "show who holds what in a room"),
        "tail": ("tail", "show a room's entries and their verdicts"),
        "post": ("post", "append one JSON message and print its verdict"),
    },
    "Work from the shell": {
        "lock": ("lock", "hold a lease while a command runs"),
        "work": ("work", "run a command for each task"),
        "add": ("add", "announce a task, or a file of them"),
        "wait": ("wait", "wait for a task, decision or barrier"),
        "tasks": ("tasks", "list tasks, a page at a time"),
        "signal": ("signal", "leave a value for a task, and wake it if it waits for that"),
        "limit": ("limit", "set, show or remove a limit that the whole fleet shares"),
        "schedule": ("schedule", "declare, list or remove cron schedules"),
        "vote": ("agree", "vote on a proposal"),
        "approve": ("agree", "vote yes, or release a barrier that waits for a person"),
        "checkin": ("agree", "check in at a barrier"),
    },
    "When something is stuck": {
        "why": ("why", "explain a task, lease, decision or barrier, and what frees it"),
        "cancel": ("intervene", "stop a task, or abort a barrier"),
        "retry": ("intervene", "give a stopped task fresh attempts"),
        "dismiss": ("intervene", "say that a failed task needs nobody's attention"),
        "revoke": ("intervene", "end somebody's lease"),
        "audit": ("audit", "check a log for one owner a task and evidence behind completions"),
    },
    "Coding agents": {
        "init": ("init", "set up this repository's editors and hooks"),
        "mcp": ("mcp", "serve the room's tools to one agent over MCP"),
        "hook": ("hook", "the checks that editors and git call"),
    },
    "Servers and storage": {
        "serve": ("serve", "serve rooms over HTTP and WebSocket, with a dashboard"),
        "auth": ("auth", "issue, list and revoke the gateway's credentials"),
        "nats": ("nats", "run a local NATS server or cluster"),
        "doctor": ("doctor", "check a log's set-up and say how to mend it"),
        "rooms": ("rooms", "list or delete rooms"),
        "export": ("export", "print a room's log, one stamped message a line"),
        "import": ("export", "fill a new room from an export"),
        "compact": ("compact", "archive a room's old entries to a file, then trim them"),
        "retention": ("retention", "show or set how much history a room keeps by itself"),
        "upgrade": ("upgrade", "move a room from protocol 1 to 2"),
    },
    "Proof": {
        "replay": ("replay", "give each line of an export its verdict"),
        "simulate": ("simulate", "run agents through seeded faults on virtual time"),
        "conformance": ("conformance", "check an implementation or an agent against the spec"),
        "chaos": ("chaos", "run real agents and servers through real faults"),
    },
}
_TABLE = {name: entry for group in COMMANDS.values() for name, entry in group.items()}
_EXIT_CODES = "Exit codes: 0 done, 1 failed, 2 wrong usage or input, 3 refused, 4 log unreachable."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        import re

        from roomlog.bus.urls import redact_url

        # argparse quotes the words that it cannot place, and a URL may hold a password.
        message = re.sub(r"\w+://\S*[^\s']", lambda url: redact_url(url[0]), message)
        complain(f"{message}; see `{self.prog} --help`")
        sys.exit(USAGE)


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name not in _TABLE:
        return _without_command(name)
    module_name, summary = _TABLE[name]
    for stream, mode in (("stdin", "r"), ("stdout", "w")):
        if getattr(sys, stream) is None:  # closed, as by `<&-`
            setattr(sys, stream, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack an agent's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        require_posix("this command")
        module = __import__(f"roomlog.cli.commands.{module_name}", fromlist=["_"])
        parser = _Parser(
            prog=f"roomlog {name}",
            description=f"{summary[0].upper()}{summary[1:]}.",
            # Each `add_argument` makes a formatter. One with no width imports shutil: a slow start.
            formatter_class=lambda prog: argparse.HelpFormatter(prog, width=1000),
            allow_abbrev=False,
        )
        getattr(module, f"configure_{name}")(parser)
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        outcome = getattr(module, f"run_{name}")(_parse(parser, rest))
        if not isinstance(outcome, int):
            import asyncio

            outcome = asyncio.run(outcome)
        sys.stdout.flush()
        return int(outcome)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has all that it wants, as with `| head`. Python would flush again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        code = exit_code_of(error)
        if code is None:
            raise
        complain(str(error))
        return code


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    if parser.get_default("wrapped") is None or "--" not in words:
        return parser.parse_args(words)
    split = words.index("--")
    args = parser.parse_args(words[:split])
    args.wrapped = words[split + 1 :]
    return args


def _without_command(word: str) -> int:
    if word == "--version":
        from importlib.metadata import version

        print(f"roomlog {version('roomlog')}")
        return 0
    if word in ("", "-h", "--help", "help"):
        lines = ["usage: roomlog COMMAND [OPTIONS]    (`roomlog COMMAND --help` says more)"]
        for title, group in COMMANDS.items():
            lines += ["", title, *(f"  {name:13}{entry[1]}" for name, entry in group.items())]
        print("\n".join([*lines, "", _EXIT_CODES]), file=sys.stdout if word else sys.stderr)
        return 0 if word else USAGE
    from difflib import get_close_matches

    if word.startswith("-"):
        hint = "options go after the command"
    elif close := get_close_matches(word, _TABLE, 1):
        hint = f"did you mean `{close[0]}`?"
    else:
        hint = "see `roomlog --help`"
    complain(f"there is no command {word.partition('=')[0]!r}; {hint}")
    return USAGE
