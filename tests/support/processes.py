"""Real processes under test: `freeze(pid, url)`, `thaw(pid)`, and scripts that never leak."""

import subprocess
import sys
from contextlib import contextmanager

from roomlog.bus.freezing import freeze, thaw

__all__ = ["freeze", "python_process", "thaw"]


@contextmanager
def python_process(source, *args, **options):
    """Run `source` with text pipes on its input and output; it is killed when the block ends."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([sys.executable, "-c", source, *map(str, args)], **options) as process:
        try:
            yield process
        finally:
            process.kill()
