"""NVIDIA GPUs, and AMD's, which torch also calls cuda."""

from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.distributed.parallel_state import graph_capture

from graph_proposer.capture.backend import Backend
from graph_proposer.capture.cuda import CudaBackend, capture_stream
from graph_proposer.engine.platforms.default import VllmPlatform


class CudaPlatform(VllmPlatform):
    maps_cache_before_capture = False  # vLLM reserves its addresses, and maps them once it knows what the graphs took

    def capturing(self, backend: str) -> AbstractContextManager[object]:
        """vLLM's collectives must know that they are being captured, and can replay only once that is over."""
        if backend != "cuda":
            return nullcontext()
        # Given no stream, vLLM would make one for each bucket.
        stream = capture_stream(torch.cuda.current_device())
        context: AbstractContextManager[object] = graph_capture(self.speculator.device, stream)
        return context

    def create_backend(self, name: str) -> Backend:
        """vLLM's router puts the graphs' pool in memory that a sleep releases, as it does for its own."""
        if name != "cuda":
            return super().create_backend(name)
        return CudaBackend(lambda pool: capture_pool(pool, self.speculator.vllm_config))
