"""What the commands share: options, exit codes and safe output. Cheap to import."""

import argparse
import os
import sys

DONE, FAILED, USAGE, REFUSED, UNREACHABLE = range(5)
FOR_EVER = 366 * 86_400  # the longest duration that the protocol takes


def add_log_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        help="the log: sqlite:///FILE, nats://HOST:PORT or ws://HOST:PORT "
        "(default: $ROOMLOG_URL, else this repository's embedded log)",
    )


def add_room_options(parser: argparse.ArgumentParser, *, agent: bool = True) -> None:
    """`--url` and `--room`, and `--as` for a command that writes."""
    add_log_option(parser)
    parser.add_argument(
        "--room",
        default=os.environ.get("ROOMLOG_ROOM") or "main",
        help="the room (default: $ROOMLOG_ROOM, else main)",
    )
    if agent:
        parser.add_argument(
            "--as",
            dest="agent",
            metavar="AGENT",
            default=os.environ.get("ROOMLOG_AGENT") or _login_name(),
            help="who is speaking (default: $ROOMLOG_AGENT, else your login name)",
        )


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def add_wait_options(parser: argparse.ArgumentParser, what: str) -> None:
    """Both set `wait_seconds`, which is None if neither is given."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--wait", dest="wait_seconds", action="store_const", const=FOR_EVER, help=f"wait {what}"
    )
    group.add_argument(
        "--wait-seconds", type=seconds_or_zero, metavar="S", help="wait, but for at most this long"
    )


def add_wrapped_command(parser: argparse.ArgumentParser) -> None:
    """All that follows the first `--` goes into `wrapped`, unread."""
    parser.set_defaults(wrapped=[])


def seconds(text: str, least: float = 0.001) -> float:
    """An argparse type. Zero is refused, never taken for "the default"."""
    try:
        if least <= float(text) <= FOR_EVER:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds from {least:g} to {FOR_EVER}"
    )


def seconds_or_zero(text: str) -> float:
    return seconds(text, 0)


def positive(text: str, least: int = 1) -> int:
    """An argparse type."""
    if not (text.isascii() and text.isdigit() and len(text) < 16 and int(text) >= least):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} or more")
    return int(text)


def natural(text: str) -> int:
    return positive(text, 0)


def _login_name() -> str:
    name = os.environ.get("USER") or os.environ.get("LOGNAME") or ""
    plain = "".join(char if char.isascii() and char.isalnum() else "-" for char in name)
    return plain.strip("-")[:64] or "operator"


def printable(text: str) -> str:
    """`text` on one line, with anything that a terminal would act on spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """`printable`, but line breaks and tabs stay."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def complain(text: str) -> None:
    print(f"roomlog: {printable(text)}", file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    """An agent's text as output: exact in a pipe, and harmless on a terminal."""
    if sys.stdout.isatty():
        print(printable_lines(text), flush=True)
    else:
        print_json_line(text.encode())


def print_json(value: object) -> None:
    """One line of JSON, flushed. Characters that a terminal would act on are escaped."""
    import msgspec

    print_json_line(msgspec.json.encode(value))


def print_json_line(line: bytes) -> None:
    if sys.stdout.isatty() and not (text := line.decode(errors="replace")).isprintable():
        import json

        line = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text).encode()
    sys.stdout.flush()
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def exit_code_of(error: Exception) -> int | None:
    """None for an error that is a bug in roomlog, which deserves its traceback."""
    from roomlog.agents.errors import NotFound, Refused
    from roomlog.bus.errors import Forbidden, LogUnreachable, NoSuchRoom, RoomlogError

    if isinstance(error, Refused | Forbidden):
        return REFUSED
    if isinstance(error, LogUnreachable):
        return UNREACHABLE
    bad_path = FileNotFoundError | IsADirectoryError | NotADirectoryError
    if isinstance(error, ValueError | NoSuchRoom | NotFound | bad_path):
        return USAGE
    return FAILED if isinstance(error, RoomlogError | OSError) else None
