"""The whole function as one C++ call, compiled ahead of time by Inductor. A deep model has a call for each layer."""

import shutil
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, fx

from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Replay
from graph_proposer.capture.build_cache import cached_build, compiler
from graph_proposer.capture.direct_calls import direct_calls
from graph_proposer.capture.regions import Compiled, compile_regions, uncompiled
from graph_proposer.capture.trace import trace

SETTINGS = {
    "cpp.min_chunk_size": 16384,  # waking a thread costs more than a smaller loop does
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
    options = SETTINGS | {"aot_inductor.custom_ops_to_c_shims": direct_calls(module)}
    with torch.inference_mode(False), torch.no_grad():
        exported = torch.export.export(module, tuple(inputs)).module(check_guards=False)
        library = Path(str(torch._inductor.aot_compile(exported, tuple(inputs), options=options)))
    for built in (library, library.with_suffix(".json")):  # the second lists calls through the dispatcher, if any
        if built.exists():
            shutil.move(built, folder / f"graph{built.suffix}")


def _open(folder: Path) -> Compiled:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / "graph.so"), 1).run


def _load(module: fx.GraphModule, inputs: list[Tensor]) -> Compiled:
    # Weights are inputs, so the operators and the inputs' layouts are all there is to a graph.
    layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs]
    source = f"{module.code} {layouts} {SETTINGS} {direct_calls(module)} {torch.get_num_threads()} threads"
    return cached_build("a graph", source, partial(_compile, module, inputs), _open)


def _load_if_repeated(module: fx.GraphModule, inputs: list[Tensor], repeats: int) -> Compiled:
    """A region that runs once a round would save a few milliseconds at most, for half a minute of compiling."""
    return _load(module, inputs) if repeats > 1 else uncompiled(module)


class InductorBackend(Backend):
    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        module, inputs = trace(function, buffers, host_lengths)
        run = compile_regions(module, inputs, _load_if_repeated) or _load(module, inputs)
        return lambda host_lengths: tuple(run(inputs))
