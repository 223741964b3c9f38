"""One CUDA graph over the kernels that Inductor fuses."""

from collections.abc import Callable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, fx

from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Outputs, Replay
from graph_proposer.capture.regions import Compiled, compile_regions
from graph_proposer.capture.trace import trace


def _compile(module: fx.GraphModule, inputs: list[Tensor], repeats: int = 1) -> Compiled:
    with torch.inference_mode(False), torch.no_grad():
        compiled: Callable[..., Sequence[Tensor]] = torch._inductor.compile(module, list(inputs))
    return lambda tensors: compiled(*tensors)


def fuse(function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Callable[[], Outputs]:
    """The function as few kernels, on the same buffers. It has no guards, so it cannot recompile."""
    module, inputs = trace(function, buffers, host_lengths)
    run = compile_regions(module, inputs, _compile) or _compile(module, inputs)
    return lambda: tuple(run(inputs))


class CudaBackend(Backend):
    max_default_buckets = 8

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        # Our graphs share a pool. It is not the target's, where a replay could overwrite tensors that the target still
        # needs, nor that of graphs since destroyed, which torch cannot reuse.
        pool = next((graph.pool() for graph in self._graphs), None)
        run, graph = fuse(function, buffers, host_lengths), torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # a first launch builds kernels and the stream's workspaces, which a capture cannot hold
        with torch.cuda.graph(graph, pool=pool, stream=self._stream):
            outputs = run()
        self._graphs.add(graph)

        # `run` owns tensors that the graph reads, so it has to live as long.
        def replay(host_lengths: HostLengths, keep_alive: object = run) -> Outputs:
            graph.replay()
            return outputs

        return replay
