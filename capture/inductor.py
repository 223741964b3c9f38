"""The whole function as one C++ call, compiled ahead of time by Inductor. A deep model has a call for each layer.

A graph takes any number of rows, so the buckets share what is compiled, and no batch is padded.
"""

import gc
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, fx
from torch.export import Dim

from graph_proposer.capture.any_rows import TRACED_ROWS, Size, trace_for_any_rows
from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Replay, Unpadded
from graph_proposer.capture.build_cache import cached_build, compiler
from graph_proposer.capture.direct_calls import direct_calls, is_direct_call
from graph_proposer.capture.regions import Compiled, compile_regions
from graph_proposer.capture.trace import trace

TYPICAL_ROWS = 8  # Inductor decides for this many rows which loops the threads share
SHARED_LOOP = 32768  # elements. Waking the threads costs more than a smaller loop does
SETTINGS = {
    "cpp.dynamic_threads": False,  # under vLLM's CPU backend it is true, and the threads then share the smallest loop
    "compile_threads": 1,  # the graph is one file, so a pool of compiler processes would only idle
    "aot_inductor.enable_line_tables": False,  # they are for a debugger, and slow the compiler
    # Inductor keeps these, 290 MB of them, in the shared temporary folder, wherever it is told to build.
    "aot_inductor.precompile_headers": False,
    "cpp_cache_precompile_headers": False,
    # Inductor's test builds take any failure, a full disk too, to mean that the CPU has no vector instructions.
    "cpp.vec_isa_ok": True,
}


def _compile(module: fx.GraphModule, inputs: list[Tensor], folder: Path) -> None:
    """Builds a plain library in `folder`, and not a .pt2 package.

    The writer of a package aborts the process on a full disk. Its loader runs the compiler, and unpacks into the shared
    temporary folder.
    """
    compiler()  # raises a clear error if there is none
    options = SETTINGS | {
        "cpp.min_chunk_size": SHARED_LOOP // torch.get_num_threads(),
        "aot_inductor.custom_ops_to_c_shims": direct_calls(module),
    }
    with torch.inference_mode(False), torch.no_grad():
        examples, dims = _examples(module, inputs)
        exported = torch.export.export(module, examples, dynamic_shapes=dims).module(check_guards=False)
        library = Path(str(torch._inductor.aot_compile(exported, examples, options=options)))
    for built in (library, library.with_suffix(".json")):  # the second lists calls through the dispatcher, if any
        if built.exists():
            shutil.move(built, folder / f"graph{built.suffix}")


def _examples(module: fx.GraphModule, inputs: list[Tensor]) -> tuple[tuple[Tensor, ...], list[dict[int, Dim]]]:
    """Returns inputs to compile for, and the dimensions of each that follow the rows."""
    rows = Dim("rows", min=1)
    examples, dims = [], []
    for x, sizes in zip(inputs, _varying_sizes(module), strict=True):
        shape = [sizes[dim].at(TYPICAL_ROWS) if dim in sizes else size for dim, size in enumerate(x.shape)]
        examples.append(torch.zeros(shape, dtype=x.dtype) if sizes else x)
        dims.append({dim: size.slope * rows + size.offset for dim, size in sizes.items()})
    return tuple(examples), dims


def _varying_sizes(module: fx.GraphModule) -> list[dict[int, Size]]:
    """Returns those of each input, by dimension."""
    shapes = (node.meta["shape"] for node in module.graph.find_nodes(op="placeholder"))
    return [{dim: size for dim, size in enumerate(each) if isinstance(size, Size) and size.slope} for each in shapes]


def _layout(node: fx.Node, x: Tensor, varying: dict[int, Size]) -> tuple[object, ...]:
    """Our kernels ask a tensor for its size. So a graph fits a KV cache of any length, and each start has another."""
    is_only_passed_on = all(is_direct_call(user) for user in node.users)
    return x.dtype, x.shape[1:] if is_only_passed_on else x.shape, varying or x.stride()


def _reads_in_place(module: fx.GraphModule) -> bool:
    """A graph that gathers its context is a step down. It is compiled for fixed sizes, which asks less of Inductor."""
    return any("paged_attention" in str(operator) for operator in direct_calls(module))


def _open(folder: Path) -> Compiled:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / "graph.so"), 1).run


@contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """A finalizer that reads a tensor would be traced too. On vLLM's CPU backend, a dead engine's layers have one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class InductorBackend(Backend):
    def __init__(self) -> None:
        self._loaded: dict[str, Compiled] = {}  # by source
        self._most_rows = 0  # of any capture so far. The largest bucket comes first

    @_collecting_no_garbage()
    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        self._most_rows = max(self._most_rows, len(host_lengths))
        graph = trace_for_any_rows(function, buffers) if self._most_rows >= TRACED_ROWS[-1] else None
        if graph is None or not _reads_in_place(graph.module):
            module, inputs = trace(function, buffers, host_lengths)
            run = self._compiled(module, inputs)
            return lambda host_lengths: tuple(run(inputs))
        run = self._compiled(graph.module, graph.inputs)
        inputs_for = cache(graph.inputs_for)
        return Unpadded(lambda host_lengths: tuple(run(inputs_for(len(host_lengths)))))

    def _compiled(self, module: fx.GraphModule, inputs: list[Tensor]) -> Compiled:
        return compile_regions(module, inputs, self._load) or self._load(module, inputs)

    def _load(self, module: fx.GraphModule, inputs: list[Tensor]) -> Compiled:
        # Weights are inputs, so the operators and the inputs' layouts are all there is to a graph.
        varying = _varying_sizes(module)
        layouts = list(map(_layout, module.graph.find_nodes(op="placeholder"), inputs, varying))
        tuning = TYPICAL_ROWS, SHARED_LOOP, torch.get_num_threads()
        source = f"{module.code} {layouts} {SETTINGS} {direct_calls(module)} {tuning}"
        if source not in self._loaded:
            build = partial(_compile, module, inputs)
            self._loaded[source] = cached_build("a graph", source, build, _open)
        run = self._loaded[source]
        # An input that follows the rows was compiled for as a contiguous one. A region may be given another.
        strided = [index for index, sizes in enumerate(varying) if sizes and not inputs[index].is_contiguous()]
        if not strided:
            return run
        return lambda tensors: run([x.contiguous() if index in strided else x for index, x in enumerate(tensors)])
