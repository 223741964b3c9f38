"""vLLM's GPU worker and model runner, on CPU tensors."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # stubs streams and events, so it must come first

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.worker_base import CompilationTimes

from capture.build_cache import has_compiler
from graph_proposer.host import experts, kernels, step
from graph_proposer.host.linear import pack_linears

KV_CACHE_BYTES = 1 << 30  # unless --kv-cache-memory-bytes is given


class HostCommunicator(DeviceCommunicatorBase):
    def all_reduce(self, input_: torch.Tensor) -> Any:
        # The base class sums in place, while the operator that calls it promises compilers a new tensor.
        return super().all_reduce(input_.clone(memory_format=torch.contiguous_format))


def _rerun_in_place_of_graphs(manager: Any, create_forward_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Stands in for vLLM's own CUDA graphs, so that the runner pads batches and captures as it does on a device."""
    for shape in manager._capture_descs.get(CUDAGraphMode.FULL, []):
        manager.graphs[shape] = SimpleNamespace(replay=partial(create_forward_fn(shape), CUDAGraphMode.NONE))
    manager._graphs_captured = True


class HostWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        kernels.install()
        step.install()
        experts.install()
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
        if not self.model_config.enforce_eager:
            if has_compiler():  # the platform itself must run without one
                pack_linears(self.model_runner.model)
            self.model_runner.capture_model()
        # As on a GPU, this is where an eager speculator first sees attention metadata and the cache.
        limits = self.scheduler_config
        self.model_runner._dummy_run(min(limits.max_num_seqs, limits.max_num_batched_tokens), skip_eplb=True)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
