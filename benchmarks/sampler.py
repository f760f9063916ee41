"""A profiler that looks at the running line on each tick of CPU time.

Unlike cProfile it adds nothing to each call, and time spent waiting is not counted.
"""

import signal
from collections import Counter
from pathlib import Path
from types import FrameType


class Sampler:
    """Counts inside `with`. Compiled code and system calls count for the function that calls."""

    def __init__(self) -> None:
        self.functions: Counter[tuple[str, str]] = Counter()
        self._counting = False
        signal.signal(signal.SIGPROF, self._sample)
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)

    def _sample(self, number: int, frame: FrameType | None) -> None:
        if self._counting and frame is not None:
            self.functions[frame.f_code.co_filename, frame.f_code.co_qualname] += 1

    def __enter__(self) -> None:
        self._counting = True

    def __exit__(self, *exc_info: object) -> None:
        self._counting = False

    def stop(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)

    def rows(self, functions_each: int = 6) -> list[list[str]]:
        """Each folder's share, followed by those of its costliest functions."""
        total, rows = self.functions.total(), []
        folders: dict[str, Counter[str]] = {}
        for (file, function), ticks in self.functions.items():
            path = Path(file)
            folders.setdefault(path.parent.name, Counter())[f"{path.name} {function}"] += ticks
        for folder, inside in sorted(folders.items(), key=lambda item: -item[1].total()):
            rows.append([f"{folder}/", f"{inside.total() / total:.1%}"])
            for name, ticks in inside.most_common(functions_each):
                rows.append([f"    {name}", f"{ticks / total:.1%}"])
        return rows
