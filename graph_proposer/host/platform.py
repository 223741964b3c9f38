"""What vLLM asks of a platform, answered for a CPU."""

import os
from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum


class HostPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode  # vllm.config imports the platform

        from graph_proposer.host import stores

        stores.install()  # the front end opens a store too, and runs no worker
        compilation = vllm_config.compilation_config
        parallel = vllm_config.parallel_config
        compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:  # piecewise graphs would need a compiled target
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        parallel.disable_custom_all_reduce = True
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "graph_proposer.host.worker.HostWorker"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        return "graph_proposer.host.attention.SdpaBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "graph_proposer.host.worker.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True  # otherwise vLLM resets cudagraph_mode to NONE

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True  # layers with a window then get cache groups of their own, as on a device

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True  # a graph can hold an operator, but not a call to a process group

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return os.cpu_count() or 1

    @classmethod
    def graph_pool_handle(cls) -> None:
        """There is no memory pool."""

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels are for CUDA."""

    @classmethod
    def set_device(cls, device: Any) -> None:
        """There is one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """torch.manual_seed covers the CPU."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Target and draft layers may share an index."""
