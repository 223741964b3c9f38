"""vllm-ascend's own worker and model runner, on CPU tensors.

Its layers run on the CPU kernels, its graphs on the stand-in, and its Triton kernels in Triton's interpreter.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch_npu
from torch.utils._pytree import tree_leaves
from vllm.distributed import init_distributed_environment
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import set_random_seed
from vllm_ascend import utils
from vllm_ascend.ops import rotary_embedding
from vllm_ascend.ops.rotary_embedding import AscendMRotaryEmbedding
from vllm_ascend.ops.triton import triton_utils
from vllm_ascend.patch.worker import patch_qwen3_5
from vllm_ascend.worker import worker

from graph_proposer.engine.platforms import ascend
from tests.ascend.support import kernels, launches, stand_in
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


def _gemma_norm(x, weight, epsilon):
    normed = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    stand_in.launch_unseen("Gemma's norm", lambda: normed.copy_(kernels.rms_norm(x, 1 + weight, epsilon)[0]))
    return normed, None


def _split_norm_rotate(*, qkv, q_weight, k_weight, cos_sin, num_q_heads, num_kv_heads, head_size, eps, rope_dim, **_):
    """Qwen3.5's one launch from its projection to queries, keys, values and gates. A text's three planes are alike."""
    widths = [heads * head_size for heads in (num_q_heads, num_kv_heads, num_kv_heads, num_q_heads)]
    results = [torch.empty(len(qkv), width, dtype=qkv.dtype, device=qkv.device) for width in widths]

    def run():
        gated, key, value = qkv.unflatten(1, (-1, head_size)).split([2 * num_q_heads, num_kv_heads, num_kv_heads], 1)
        query, key = kernels.rms_norm(gated[:, ::2], q_weight, eps)[0], kernels.rms_norm(key, k_weight, eps)[0]
        rows = torch.arange(len(qkv))
        query, key = RotaryEmbedding.forward_static(rows, query, key, head_size, rope_dim, cos_sin[0], True)
        for result, found in zip(results, (query, key, value, gated[:, 1::2]), strict=True):
            result.copy_(found.flatten(1))

    stand_in.launch_unseen("split, norm and rotate", run)
    return results


def _scatter_heads_first(key, value, key_cache, value_cache, slots, *, cache_mode, scatter_mode):
    """vllm-ascend's own operator for A2 and A3."""
    assert scatter_mode == "NHSD"
    caches = key_cache.transpose(1, 2), value_cache.transpose(1, 2)
    write = partial(kernels.scatter, key, value, *caches, slots, cache_mode=cache_mode)
    stand_in.launch_unseen("npu_scatter_pa_kv_cache", write)


def _use_vllms_kernels():
    """For those of vllm-ascend that are compiled with CANN, or that Triton's interpreter is too slow for."""
    rotary_embedding.rope_forward_triton = _rotate_in_place
    AscendMRotaryEmbedding.forward_oot = AscendMRotaryEmbedding.forward_native
    torch.ops.vllm.triton_split_qkv_rmsnorm_mrope = _split_norm_rotate
    torch.ops._C_ascend.npu_gemma_rms_norm = _gemma_norm
    torch.ops._C_ascend.npu_scatter_pa_kv_cache = _scatter_heads_first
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
        ascend.get_vectorcore_num = lambda: 40  # the fewest that a chip has. Our round picks its kernels by it
        triton_utils._UB_SIZE_BYTES = triton_utils.DEFAULT_UB_SIZE_BYTES
        self.init_snapshot = SimpleNamespace(free_memory=stand_in.state.free_bytes)
        return torch.device("cpu")

    def determine_available_memory(self):
        self.counted_by_vllm = launches.allocated_on_device()  # it sizes the cache from what is left
        return super().determine_available_memory()

    def _warm_up_atb(self):
        """ATB is part of CANN."""
