"""The whole function as one C++ call, compiled ahead of time by Inductor."""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from capture.backend import Backend, BuffersT, Function, HostLengths, Replay


def require_compiler() -> None:
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise RuntimeError(
            f"The inductor backend needs a C++ compiler, and {compiler!r} was not found. "
            "Install g++, point CXX at a compiler, or choose the eager backend."
        )


def trace(
    function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths
) -> tuple[fx.GraphModule, list[Tensor]]:
    """The function's operators, and the inputs to call them with.

    Tensors that the function closes over become inputs too. Left as constants, the compiler would copy them, and a
    graph must go on reading the memory that its owner writes.
    """
    module = make_fx(lambda *tensors: function(type(buffers)(*tensors), host_lengths))(*buffers)
    graph, inputs = module.graph, list[Tensor](buffers)
    last_input = graph.find_nodes(op="placeholder")[-1]
    lifted: dict[str, fx.Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if node.target not in lifted:
            with graph.inserting_after(last_input):
                last_input = lifted[node.target] = graph.placeholder(f"closure_{len(lifted)}")
            inputs.append(getattr(module, node.target))
        node.replace_all_uses_with(lifted[node.target])
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule({}, graph), inputs


class InductorBackend(Backend):
    max_default_buckets = 4

    def __init__(self) -> None:
        require_compiler()

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        module, inputs = trace(function, buffers, host_lengths)
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode(False), torch.no_grad():
            package = str(Path(folder, "graph.pt2"))
            torch._inductor.aoti_compile_and_package(torch.export.export(module, tuple(inputs)), package_path=package)
            compiled = torch._inductor.aoti_load_package(package, run_single_threaded=True).loader
        return lambda host_lengths: tuple(compiled.run(inputs))
