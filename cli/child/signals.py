"""Receives signals with their origin, which Python's own handlers do not give."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

_SI_KERNEL = 0x80
_KEYS = (signal.SIGINT, signal.SIGQUIT)


class Signals:
    """Make it before any thread starts. A signal that is ignored, as under nohup, stays so."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._numbers = {each for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
        signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)

    def __contains__(self, number: int) -> bool:
        return number in self._numbers

    def deliver(self, handler: Callable[[int, bool], None]) -> None:
        """Call `handler(number, typed)` on the loop. A typed signal reached the whole job."""
        loop = asyncio.get_running_loop()

        def receive() -> None:
            with suppress(RuntimeError):  # the loop has closed
                while self._numbers:
                    loop.call_soon_threadsafe(handler, *self._next())

        threading.Thread(target=receive, name="roomlog-signals", daemon=True).start()

    def _next(self) -> tuple[int, bool]:
        if sys.platform == "linux":
            info = signal.sigwaitinfo(self._numbers)
            return info.si_signo, info.si_signo in _KEYS and info.si_code == _SI_KERNEL
        number = signal.sigwait(self._numbers)
        with suppress(OSError), open("/dev/tty", "rb") as terminal:
            return number, number in _KEYS and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        return number, False


def die_of_interrupt() -> None:
    """A shell stops its loop or script after Ctrl-C only if the command died of the signal."""
    sys.stdout.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.raise_signal(signal.SIGINT)
