"""A disk with no room, for tests of what a failed write leaves behind."""

import gc
import resource
import sys
from contextlib import contextmanager

import pytest


@contextmanager
def full_disk(max_file_bytes):
    """The kernel refuses to let any file of this process grow past the limit. Unlike a small disk, this needs no root.

    What earlier tests left must not be collected meanwhile. A dead engine's process group writes to its file store as
    it is freed, and torch aborts the process if that write fails.
    """
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)  # or an import would leave a truncated .pyc for good
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        gc.freeze()
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            gc.unfreeze()
