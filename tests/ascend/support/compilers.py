"""torchair and npugraph_ex where there may be no device."""

from graph_proposer.capture.torchair_backend import TorchairBackend
from tests.ascend.support.no_device import HAS_NPU


def runnable(mode, cache_dir):
    """With no device, the compiler's own switch runs the operators that its passes leave, on the CPU kernels."""
    backend = TorchairBackend(mode, cache_dir)
    if not HAS_NPU and mode == "ge":
        backend.config.debug.run_eagerly = True
    elif not HAS_NPU:
        backend.config.force_eager = True
    return backend
