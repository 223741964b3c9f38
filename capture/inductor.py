"""The whole function as one C++ call, compiled ahead of time by Inductor."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, fx

from capture.backend import Backend, BuffersT, Function, HostLengths, Replay
from capture.build_cache import cached_build
from capture.trace import trace

SETTINGS = {
    "cpp.min_chunk_size": 16384,  # waking a thread costs more than a smaller loop does
    "compile_threads": 1,  # the graph is one file, so a pool of compiler processes would only idle
}


def _compile(module: fx.GraphModule, inputs: list[Tensor], package: Path) -> None:
    with torch.inference_mode(False), torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            torch.export.export(module, tuple(inputs)), package_path=str(package), inductor_configs=dict(SETTINGS)
        )


class InductorBackend(Backend):
    max_default_buckets = 4

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        module, inputs = trace(function, buffers, host_lengths)
        # Weights are inputs, so the operators and the inputs' layouts are all there is to a graph.
        layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs]
        source = f"{module.code} {layouts} {SETTINGS} {torch.get_num_threads()} threads"
        package = cached_build(source, ".pt2", partial(_compile, module, inputs))
        compiled = torch._inductor.aoti_load_package(str(package), run_single_threaded=True).loader
        return lambda host_lengths: tuple(compiled.run(inputs))
