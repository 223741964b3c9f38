"""One CUDA graph over the kernels that Inductor fuses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Outputs, Replay
from graph_proposer.capture.build_cache import private_inductor_cache
from graph_proposer.capture.regions import Compiled, compile_regions
from graph_proposer.capture.trace import trace

# Takes the handle of our memory pool. Its result is entered around a capture, and yields the pool to use.
PoolRouter = Callable[["torch.cuda._POOL_HANDLE"], AbstractContextManager["torch.cuda._POOL_HANDLE"]]

# This lasts as long as the process: vLLM captures once on a small cache to profile memory, and again on the real one.
_COMPILED: dict[str, Compiled] = {}


def _is_only_passed_on(node: fx.Node) -> bool:
    """Whether only custom operators take this input, as with the paged cache. No generated kernel knows its length."""
    return all(getattr(user.target, "namespace", "aten") not in ("aten", "prims") for user in node.users)


def _signature(module: fx.GraphModule, inputs: list[Tensor]) -> str:
    """Returns a description of all that the compiled code depends on."""
    layouts = [
        (tensor.device, tensor.dtype, tensor.shape[1:] if _is_only_passed_on(node) else tensor.shape, tensor.stride())
        for node, tensor in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    ]
    results = [node.meta.get("shape") for node in module.graph.nodes if node.op == "call_function"]
    return f"{module.code} {layouts} {results}"


def _compile(module: fx.GraphModule, inputs: list[Tensor]) -> Compiled:
    signature = _signature(module, inputs)
    if signature not in _COMPILED:
        with torch.inference_mode(False), torch.no_grad():
            # The signature does the work of Inductor's assertions, which would refuse a longer cache.
            run: Callable[..., Sequence[Tensor]] = torch._inductor.compile(
                module, list(inputs), {"size_asserts": False}
            )
        _COMPILED[signature] = lambda tensors: run(*tensors)
    return _COMPILED[signature]


def fuse(function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Callable[[], Outputs]:
    """Returns the function compiled into few kernels, on the same buffers. It has no guards, so it cannot recompile."""
    module, inputs = trace(function, buffers, host_lengths)
    with private_inductor_cache():
        run = compile_regions(module, inputs, _compile) or _compile(module, inputs)
        run(inputs)  # a first launch builds and tunes the kernels, which a capture cannot hold
    return lambda: tuple(run(inputs))


@cache
def capture_stream(device: int) -> torch.cuda.Stream:
    """Returns the process's one stream for captures. Each stream costs a cuBLAS workspace, and torch has only 32."""
    return torch.cuda.Stream(device)


class _Siblings:
    """The graphs captured on one stream. They live until the last of their replays is gone, and then go together.

    They all write to the stream's cuBLAS workspace, which torch frees when any one is destroyed (pytorch#193402).
    Inductor's own cure, clearing every workspace around a capture, would free those of the target's graphs.
    """

    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        # In the target's pool, a replay could overwrite tensors that the target still needs. And torch cannot reuse
        # the pool of graphs that have been destroyed.
        self.pool = torch.cuda.graph_pool_handle()


_SIBLINGS: WeakValueDictionary[int, _Siblings] = WeakValueDictionary()  # by device


class CudaBackend(Backend):
    def __init__(self, route_pool: PoolRouter = nullcontext) -> None:
        """`route_pool` lets a server put the graphs in memory that it releases when it sleeps."""
        self._route_pool = route_pool

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        run = fuse(function, buffers, host_lengths)
        device = torch.cuda.current_device()
        stream = capture_stream(device)
        siblings = _SIBLINGS.setdefault(device, _Siblings())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # makes the stream's workspaces
        graph = torch.cuda.CUDAGraph()
        siblings.graphs.append(graph)  # before the capture, since destroying a failed graph frees the workspace too
        with self._route_pool(siblings.pool) as pool, torch.cuda.graph(graph, pool=pool, stream=stream):
            outputs = run()

        # `run` owns tensors that the graph reads, so it has to live as long.
        def replay(host_lengths: HostLengths, keep_alive: object = (run, siblings)) -> Outputs:
            graph.replay()
            return outputs

        return replay
