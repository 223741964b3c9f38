"""NVIDIA GPUs, and AMD's, which torch also calls cuda."""

from contextlib import AbstractContextManager, nullcontext

from vllm.distributed.parallel_state import graph_capture

from graph_proposer.serving.platforms.default import DefaultPlatform


class CudaPlatform(DefaultPlatform):
    maps_cache_before_capture = False  # vLLM reserves its addresses, and maps them once it knows what the graphs took
    captures_stock_prefill = True

    def capturing(self, backend: str) -> AbstractContextManager[object]:
        """vLLM's collectives must know that they are being captured, and can replay only once that is over."""
        return graph_capture(self.speculator.device) if backend == "cuda" else nullcontext()
