"""One CUDA graph over the kernels that Inductor fuses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from capture.backend import Backend, BuffersT, Function, HostLengths, Outputs, Replay
from capture.inductor import trace


def fuse(function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Callable[[], Outputs]:
    """The function as few kernels, on the same buffers. It has no guards, so it cannot recompile."""
    module, inputs = trace(function, buffers, host_lengths)
    with torch.inference_mode(False), torch.no_grad():
        compiled: Callable[..., Sequence[Tensor]] = torch._inductor.compile(module, list(inputs))
    return lambda: tuple(compiled(*inputs))


class CudaBackend(Backend):
    max_default_buckets = 8

    def __init__(self) -> None:
        # Not the target's pool, where a replay could overwrite tensors that the target still needs.
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        run = fuse(function, buffers, host_lengths)
        run()  # kernels are built and tuned on their first launch, which a capture cannot hold
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = run()

        # `run` owns tensors that the graph reads, so it has to live as long.
        def replay(host_lengths: HostLengths, keep_alive: object = run) -> Outputs:
            graph.replay()
            return outputs

        return replay
