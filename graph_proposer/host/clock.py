"""A clock that stands still while the host platform emulates a Triton kernel. On a device it is an ordinary clock.

Stock launches kernels that cost microseconds on a device, and counting their emulated time would flatter us.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_emulated_seconds = 0.0


def now() -> float:
    return time.perf_counter() - _emulated_seconds


@contextmanager
def emulating() -> Iterator[None]:
    global _emulated_seconds
    start = now()
    yield
    _emulated_seconds += now() - start
