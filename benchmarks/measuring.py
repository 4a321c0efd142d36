"""Time and memory of a block of code."""

import re
import time
from pathlib import Path


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Memory:
    """`seconds`, and the `peak` of resident memory above what the process had at the start."""

    def __enter__(self):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
        self._before, self._began = _status("VmRSS"), time.perf_counter()
        return self

    def __exit__(self, *exception):
        self.seconds = time.perf_counter() - self._began
        self.peak = _status("VmHWM") - self._before
