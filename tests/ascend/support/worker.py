"""vllm-ascend's own worker and model runner, on CPU tensors.

Its layers run on the CPU kernels, its graphs on the stand-in, and its Triton kernels in Triton's interpreter.
"""

from types import SimpleNamespace

import torch
import torch_npu
from vllm.distributed import init_distributed_environment
from vllm.utils.torch_utils import set_random_seed
from vllm_ascend import utils
from vllm_ascend.ops.rotary_embedding import AscendRotaryEmbedding
from vllm_ascend.ops.triton import triton_utils
from vllm_ascend.worker import worker

from tests.ascend.support import stand_in


def _remember_nz_weights():
    """A CPU tensor has no formats, so a cast to NZ only marks it."""
    addresses = set()

    def cast(weight, acl_format):
        addresses.add(weight.data_ptr())
        return weight

    torch_npu.npu_format_cast = cast
    utils.is_internal_npu_format = lambda tensor: tensor.data_ptr() in addresses


class CpuNpuWorker(worker.NPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        for name in ("_register_atb_extensions", "check_ascend_device_type", "bind_cpus"):
            setattr(worker, name, lambda *args, **kwargs: None)
        _remember_nz_weights()
        # The stock speculator reads host tensors while it captures, and here those look like the device's.
        stand_in.state.refuses_host_reads = vllm_config.speculative_config.custom_method is not None
        AscendRotaryEmbedding.forward_oot = AscendRotaryEmbedding.forward_native  # its kernel is too slow to interpret
        vllm_config.device_config.device = torch.device("cpu")
        super().__init__(vllm_config, *args, **kwargs)

    def _init_device(self):
        worker.init_distributed_environment = lambda *args: init_distributed_environment(*args[:-1], "gloo")
        self._init_worker_distributed_environment()
        set_random_seed(self.model_config.seed)
        triton_utils._NUM_AICORE = triton_utils._NUM_VECTORCORE = 1
        triton_utils._UB_SIZE_BYTES = triton_utils.DEFAULT_UB_SIZE_BYTES
        self.init_snapshot = SimpleNamespace(free_memory=stand_in.state.free_bytes)
        return torch.device("cpu")

    def _warm_up_atb(self):
        """ATB is part of CANN."""
