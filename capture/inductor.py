"""The whole function as one C++ call, compiled ahead of time by Inductor. A deep model is one call a layer."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, fx

from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Replay
from graph_proposer.capture.build_cache import cached_build
from graph_proposer.capture.regions import Compiled, compile_regions, uncompiled
from graph_proposer.capture.trace import trace

SETTINGS = {
    "cpp.min_chunk_size": 16384,  # waking a thread costs more than a smaller loop does
    "compile_threads": 1,  # the graph is one file, so a pool of compiler processes would only idle
}


def _compile(module: fx.GraphModule, inputs: list[Tensor], package: Path) -> None:
    with torch.inference_mode(False), torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            torch.export.export(module, tuple(inputs)), package_path=str(package), inductor_configs=dict(SETTINGS)
        )


def _load(module: fx.GraphModule, inputs: list[Tensor]) -> Compiled:
    # Weights are inputs, so the operators and the inputs' layouts are all there is to a graph.
    layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs]
    source = f"{module.code} {layouts} {SETTINGS} {torch.get_num_threads()} threads"
    package = cached_build(source, ".pt2", partial(_compile, module, inputs))
    run: Compiled = torch._inductor.aoti_load_package(str(package), run_single_threaded=True).loader.run
    return run


def _load_if_repeated(module: fx.GraphModule, inputs: list[Tensor], repeats: int) -> Compiled:
    """A region that runs once a round would save under a millisecond, for half a minute of compiling."""
    return _load(module, inputs) if repeats > 1 else uncompiled(module)


class InductorBackend(Backend):
    max_default_buckets = 4

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        module, inputs = trace(function, buffers, host_lengths)
        run = compile_regions(module, inputs, _load_if_repeated) or _load(module, inputs)
        return lambda host_lengths: tuple(run(inputs))
