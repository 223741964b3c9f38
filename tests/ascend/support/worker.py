"""vllm-ascend's own worker and model runner, on CPU tensors.

Its layers run on the CPU kernels, its graphs on the stand-in, and its Triton kernels in Triton's interpreter.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch_npu
from torch.utils._pytree import tree_leaves
from vllm.distributed import init_distributed_environment
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import set_random_seed
from vllm_ascend import utils
from vllm_ascend.ops import rotary_embedding
from vllm_ascend.ops.layernorm import AscendGemmaRMSNorm
from vllm_ascend.ops.rotary_embedding import AscendMRotaryEmbedding
from vllm_ascend.ops.triton import triton_utils
from vllm_ascend.patch.worker import patch_qwen3_5
from vllm_ascend.worker import worker

from graph_proposer.engine.platforms import ascend
from tests.ascend.support import launches, stand_in
from tests.ascend.support.compilers import runnable


def _remember_nz_weights():
    """A CPU tensor has no formats, so a cast to NZ only marks it."""
    addresses = set()

    def cast(weight, acl_format):
        addresses.add(weight.data_ptr())
        return weight

    torch_npu.npu_format_cast = cast
    ascend.is_internal_npu_format = utils.is_internal_npu_format = lambda tensor: tensor.data_ptr() in addresses


def _rotate_in_place(query, key, *, cos_sin_cache, positions, rope_dim, is_neox_style, out_dtype):
    """One launch, as vllm-ascend's Triton kernel is."""

    def run():
        table, dim = cos_sin_cache.to(query.dtype), query.shape[-1]
        rotated = RotaryEmbedding.forward_static(positions, query, key, dim, rope_dim, table, is_neox_style)
        query.copy_(rotated[0]), key.copy_(rotated[1])

    stand_in.launch_unseen("rotary", run)
    return query, key


def _use_vllms_kernels():
    """For those of vllm-ascend that are compiled with CANN, or that Triton's interpreter is too slow for."""
    rotary_embedding.rope_forward_triton = _rotate_in_place
    for layer in (AscendMRotaryEmbedding, AscendGemmaRMSNorm):
        layer.forward_oot = layer.forward_native
    patch_qwen3_5._uses_multimodal_rope = lambda attention: False  # this only picks a fused kernel
    # A linear-attention layer adds nothing, but still has its cache, which decides the size of the draft's blocks.
    patch_qwen3_5._GDN_PATCH_TARGET.forward = lambda self, hidden_states: torch.zeros_like(hidden_states)


class _Allocator:
    """In place of CaMemAllocator. A sleep frees nothing, but loses what a device would."""

    def __init__(self, worker):
        self._worker = worker

    def get_current_usage(self):
        return 0

    def use_memory_pool(self, tag):
        return nullcontext()

    def sleep(self, offloaded_tags, discarded):
        runner = self._worker.model_runner
        parameters = self._worker._get_sleep_parameters(runner.model).values()
        weights = [x for x in parameters if x.untyped_storage().data_ptr() in discarded]
        for tensor in tree_leaves([weights, runner.kv_caches]):
            tensor.untyped_storage().fill_(0)

    def wake_up(self, tags):
        """The memory never left."""


class CpuNpuWorker(worker.NPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        for name in ("_register_atb_extensions", "check_ascend_device_type", "bind_cpus"):
            setattr(worker, name, lambda *args, **kwargs: None)
        _remember_nz_weights()
        worker.CaMemAllocator.get_instance = lambda: _Allocator(self)
        # The stock speculator reads host tensors while it captures, and here those look like the device's.
        stand_in.state.refuses_host_reads = vllm_config.speculative_config.custom_method is not None
        _use_vllms_kernels()
        ascend.TorchairBackend = runnable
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

    def determine_available_memory(self):
        self.counted_by_vllm = launches.allocated_on_device()  # it sizes the cache from what is left
        return super().determine_available_memory()

    def _warm_up_atb(self):
        """ATB is part of CANN."""
