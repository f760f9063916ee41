"""One line that says what a long wait is waiting for. It appears only on a terminal."""

import asyncio
import os
import sys
import time
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from roomlog.cli.common import printable
from roomlog.cli.describe import duration

_REFRESH_SECONDS = 0.5


class Progress:
    """`with Progress(text):` shows `text()` once the block has taken a while, and then wipes it."""

    def __init__(self, text: Callable[[], str]) -> None:
        self._text = text
        self._started = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._shown = False

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._draw)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.wipe()

    def wipe(self) -> None:
        """Make way for other output. The line comes back by itself."""
        if self._shown:
            self._shown = False
            with suppress(OSError):
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _draw(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._draw)
        with suppress(OSError):
            if not _in_background() and (text := self._text()):
                line = f"[{duration(time.monotonic() - self._started)}] {printable(text)}"
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                print(f"\r{_fit(line, columns - 1)}\x1b[K", end="", file=sys.stderr, flush=True)
                self._shown = True


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) != os.getpgrp()
    except OSError:
        return False


def _fit(line: str, columns: int) -> str:
    for index, char in enumerate(line):
        columns -= 2 if unicodedata.east_asian_width(char) in "WF" else 1
        if columns < 0:
            return line[:index]
    return line
