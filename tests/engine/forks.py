"""Makes it safe to fork vLLM's workers from a process in which earlier tests ran engines."""

import ctypes
import gc
import os
import signal

PR_SET_PDEATHSIG = 1
_inherited = []


def keep_what_was_inherited():
    """A dead engine's Gloo group may still be garbage. Freeing it joins threads that only the parent has, for ever.

    Freezing is not enough, since vLLM's workers thaw everything after a capture.
    """
    gc.unfreeze()
    _inherited.extend(gc.get_objects())
    gc.freeze()
    gc.enable()


def die_with_the_parent():
    """When a test times out, its process exits. xdist notices only once no fork holds that process's pipe open."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def install():
    os.register_at_fork(before=gc.disable, after_in_parent=gc.enable, after_in_child=keep_what_was_inherited)
    os.register_at_fork(after_in_child=die_with_the_parent)
