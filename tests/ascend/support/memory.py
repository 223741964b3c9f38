"""How much memory some work takes: by the allocator on an NPU, and otherwise by the operators that it calls."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ascend.support import launches
from tests.ascend.support.no_device import HAS_NPU


class _Allocations(TorchDispatchMode):
    """Adds up every new result, and the copies that CANN would make of strided inputs."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        known = launches.storages((args, kwargs))
        self.bytes += sum(storage.nbytes() for storage in launches.storages(result) if storage not in known)
        self.bytes += sum(tensor.nbytes for tensor in launches.copied_inputs(func, launches.tensors((args, kwargs))))
        return result


def bytes_taken_by(work):
    if not HAS_NPU:
        with _Allocations() as allocations:
            work()
        return allocations.bytes
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    work()
    torch.npu.synchronize()
    return torch.npu.max_memory_allocated() - before
