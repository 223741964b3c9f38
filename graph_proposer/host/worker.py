"""vLLM's GPU worker and model runner, on CPU tensors."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # stubs streams and events, so it must come first

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from vllm.config import CUDAGraphMode
from vllm.distributed import get_dp_group, get_ep_group
from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase, DeviceCommunicatorBase
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.worker_base import CompilationTimes

from graph_proposer.host import adaptive, experts, kernels, operators, step, stores
from graph_proposer.host.linear import PackedTarget

KV_CACHE_BYTES = 1 << 30  # unless --kv-cache-memory-bytes is given


class HostCommunicator(DeviceCommunicatorBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:  # the runner asks the manager what it supports
            self.all2all_manager = All2AllManagerBase(self.cpu_group)

    def all_reduce(self, input_: torch.Tensor) -> Any:
        # The base class sums in place, while the operator that calls it promises compilers a new tensor.
        return super().all_reduce(input_.clone(memory_format=torch.contiguous_format))

    def dispatch_router_logits(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, is_sequence_parallel: bool, *args: Any
    ) -> Any:
        """Data-parallel ranks split the experts, so each needs the tokens of all."""
        group, before, after = _rows_of_other_ranks(is_sequence_parallel)
        return tuple(group.all_reduce(F.pad(x, (0, 0, before, after))) for x in (hidden_states, router_logits))

    def combine(self, hidden_states: torch.Tensor, is_sequence_parallel: bool = False) -> Any:
        group, before, after = _rows_of_other_ranks(is_sequence_parallel)
        return group.all_reduce(hidden_states)[before : len(hidden_states) - after]


def _rows_of_other_ranks(is_sequence_parallel: bool) -> tuple[Any, int, int]:
    """Returns the group of ranks that pool their tokens, and how many tokens come before and after this rank's."""
    group = get_ep_group() if is_sequence_parallel else get_dp_group()
    sizes = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
    rank = group.rank_in_group
    return group, sum(sizes[:rank]), sum(sizes[rank + 1 :])


def _rerun_in_place_of_graphs(manager: Any, create_forward_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Stands in for vLLM's own CUDA graphs, so that the runner pads batches and captures as it does on a device."""
    for shape in manager._capture_descs.get(CUDAGraphMode.FULL, []):
        manager.graphs[shape] = SimpleNamespace(replay=partial(create_forward_fn(shape), CUDAGraphMode.NONE))
    manager._graphs_captured = True


class HostWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        kernels.install()
        operators.install()
        step.install()
        experts.install()
        stores.install()
        adaptive.install()
        CudaGraphManager.capture = _rerun_in_place_of_graphs
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or KV_CACHE_BYTES

    def compile_or_warm_up_model(self) -> Any:
        self._pack_linears()
        if not self.model_config.enforce_eager:
            self.model_runner.capture_model()
        # As on a GPU, this is where an eager speculator first sees attention metadata and the cache.
        limits = self.scheduler_config
        self.model_runner._dummy_run(min(limits.max_num_seqs, limits.max_num_batched_tokens), skip_eplb=True)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def sleep(self, level: int = 1) -> None:
        """Frees nothing, but loses what a device would: the cache and, at level 2, the weights."""
        model = self.model_runner.model
        discarded = self._discardable_parameters(model) if level == 2 else set()
        weights = [x for x in self._get_sleep_parameters(model).values() if x.untyped_storage().data_ptr() in discarded]
        for tensor in [*weights, *self.model_runner.kv_caches]:
            tensor.untyped_storage().fill_(0)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """There is nothing to restore, because `sleep` frees no memory."""

    def _pack_linears(self) -> None:
        if not self.model_config.enforce_eager:
            with suppress(OSError, RuntimeError):  # the platform itself must run where the kernels cannot be built
                PackedTarget(self.model_runner.model, self.get_draft_model())

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
