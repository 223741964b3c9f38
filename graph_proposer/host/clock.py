"""A clock that stands still while the host platform emulates a Triton kernel. On a device it is an ordinary clock.

Stock launches kernels that cost microseconds on a device, and counting their emulated time would flatter us.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_emulated_seconds = 0.0
_counts_cpu_time = False


def count_cpu_time() -> None:
    """From now on it counts only the time that the calling thread runs, so other programs disturb it far less."""
    global _counts_cpu_time
    _counts_cpu_time = True


def now() -> float:
    return (time.thread_time() if _counts_cpu_time else time.perf_counter()) - _emulated_seconds


@contextmanager
def emulating() -> Iterator[None]:
    global _emulated_seconds
    start = now()
    yield
    _emulated_seconds += now() - start
