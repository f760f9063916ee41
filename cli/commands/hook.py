"""`roomlog hook`: the checks that editors and git call.

An editor lets an edit through on any exit code but 2, and on a time-out. So this module imports
next to nothing, and whatever goes wrong in `pre-edit` or `pre-shell` blocks.
"""

import argparse
import gc
import os
import signal
import sys
from typing import NoReturn

from roomlog.cli.common import DONE, REFUSED, add_log_option, complain

BLOCK = 2
WAKE = 3
_EVENTS = ("pre-edit", "pre-shell", "news", "stop", "wake", "start", "end", "pre-commit")
PATIENCE_SECONDS = 20  # well inside the time-out that `roomlog init` sets


def add_coding_options(parser: argparse.ArgumentParser, *, agent: bool = True) -> None:
    """With no defaults of their own: variables and the repository's settings stand behind them."""
    add_log_option(parser)
    parser.add_argument("--room", help="the room (default: $ROOMLOG_ROOM, else main)")
    if agent:
        text = "a name for this one agent (default: $ROOMLOG_AGENT, else one is made up)"
        parser.add_argument("--as", dest="agent", metavar="AGENT", help=text)


def configure_hook(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("event", choices=_EVENTS)
    add_coding_options(parser)
    parser.epilog = (
        "pre-edit    reserve the file that a tool is about to write; exit 2 blocks the edit\n"
        "pre-shell   refuse a shell command that would destroy another agent's work, with exit 2\n"
        "news        print what has happened since the last tool call\n"
        "stop        send the agent back, once, if it has a task open or mail unread\n"
        "wake        wait for news for an agent at its prompt, and exit with 3 if some comes\n"
        "start       print the agent's briefing, or a subagent's instructions\n"
        "end         release all that the agent, or a stopping subagent, holds\n"
        "pre-commit  refuse staged changes to paths that another agent holds\n\n"
        "All but pre-commit read the editor's JSON on standard input. `roomlog init` installs them."
    )


def run_hook(args: argparse.Namespace) -> int:
    if args.event in ("pre-edit", "pre-shell"):
        _pre_edit(args)
    if args.event == "pre-commit":
        from roomlog.coding.hooks.commits import pre_commit

        reasons = pre_commit(vars(args))
        for reason in reasons:
            complain(reason)
        return REFUSED if reasons else DONE
    from roomlog.coding import hooks
    from roomlog.coding.hooks.input import HookInput

    given = HookInput(sys.stdin.buffer.read())
    if args.event == "end":
        hooks.end(given, vars(args))
        return DONE
    import json

    if args.event == "start":
        text = hooks.start(given, vars(args))
    else:
        text = "\n".join(f"roomlog: {x}" for x in getattr(hooks, args.event)(given, vars(args)))
    if not text:
        return DONE
    if args.event == "wake":
        print(text, file=sys.stderr)
        return WAKE
    if args.event == "stop":
        text = json.dumps({"decision": "block", "reason": text})
    elif given.from_cursor:
        text = json.dumps({"additional_context": text})
    elif given.from_gemini or given.event == "SubagentStart" or args.event == "news":
        output = {"hookEventName": given.event, "additionalContext": text}  # or it goes unread
        text = json.dumps({"hookSpecificOutput": output})
    sys.stdout.buffer.write(text.encode(errors="replace") + b"\n")
    return DONE


def _pre_edit(args: argparse.Namespace) -> NoReturn:
    gc.disable()  # a large room's state is many objects, and none of them is garbage
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, _give_up)
    signal.alarm(PATIENCE_SECONDS)
    also_on_stdout = False
    try:
        from roomlog.coding.hooks import pre_edit, pre_shell
        from roomlog.coding.hooks.input import HookInput

        given = HookInput(sys.stdin.buffer.read())
        also_on_stdout = given.from_cursor  # which is where Cursor looks for the reason
        reasons = (pre_edit if args.event == "pre-edit" else pre_shell)(given, vars(args))
    except BaseException as error:
        reasons = [_unchecked(str(error) or type(error).__name__)]
    if reasons:
        _block(reasons, also_on_stdout)
    os._exit(DONE)  # every file is closed, and the editor need not wait while modules are freed


def _unchecked(cause: str) -> str:
    return (
        f"this edit is blocked because it could not be checked: {cause}. Try once more; if that "
        "fails too, tell the user, who can run `roomlog doctor` or `roomlog init --undo`."
    )


def _give_up(number: int, frame: object) -> None:
    late = number == signal.SIGALRM
    _block([_unchecked(f"no answer in {PATIENCE_SECONDS} s" if late else "it was stopped")], False)


def _block(reasons: list[str], also_on_stdout: bool) -> None:
    """Exits at once: a closed pipe or an error while shutting down would change the exit code."""
    try:
        for reason in reasons:
            complain(reason)
        if also_on_stdout:
            print("\n".join(reasons), flush=True)
    finally:
        os._exit(BLOCK)
