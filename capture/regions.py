"""Compiles a deep model's graph layer by layer, each distinct layer once.

A compiler's time grows with the graph, and a draft of thirty layers has ninety in a round of three steps.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, fx
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.passes.split_module import split_module

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
Compiler = Callable[[fx.GraphModule, list[Tensor]], Compiled]  # takes a module, and the inputs that it will run on

# A region ends after one of these. Each layer has one, so all but the first and last layers of a step come out alike.
_CUTS = torch.ops.aten.softmax, torch.ops.aten._softmax
_FEW_REGIONS = 8  # so few compile quickly as one graph, which runs faster


def compile_regions(module: fx.GraphModule, inputs: list[Tensor], compiler: Compiler) -> Compiled | None:
    """Returns the graph with its regions compiled, which runs it once.

    Returns None if the graph is better compiled whole, because it is small or too little of it repeats.
    """
    driver = _split(module)
    regions = {name: region.graph for name, region in driver.named_children() if isinstance(region, fx.GraphModule)}
    kinds = {name: _kind(region) for name, region in regions.items()}
    if len(regions) <= _FEW_REGIONS or len(regions) < 2 * len(set(kinds.values())):
        return None
    compiled: dict[object, Compiled] = {}

    # Each region is compiled for the real outputs of those before it, since a compiler may choose its own strides.
    def compile_and_run(name: str, *arguments: Tensor) -> Sequence[Tensor]:
        key = kinds[name], *map(_layout, arguments)
        if key not in compiled:
            compiled[key] = compiler(fx.GraphModule({}, regions[name]), list(arguments))
        run = compiled[key]
        vars(driver)[name] = lambda *tensors: run(list(tensors))
        return run(list(arguments))

    for name in regions:
        delattr(driver, name)
        vars(driver)[name] = partial(compile_and_run, name)
    driver.forward(*inputs)
    return lambda tensors: driver.forward(*tensors)


def _kind(region: fx.Graph) -> tuple[object, ...]:
    shapes = (node.meta["shape"] for node in region.find_nodes(op="placeholder"))
    return *shapes, *((node.target, str(node.args), str(node.kwargs)) for node in region.nodes)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, *(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _split(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a module with a child for each region. Names start afresh in each, so equal regions have equal code."""
    numbers = {}
    cuts = 0
    for node in module.graph.nodes:
        numbers[node] = cuts
        if getattr(node.target, "overloadpacket", None) in _CUTS:
            cuts += 1
    with _use_lazy_graph_module(True):  # writing Python for every region would double the time, at every start
        return split_module(
            module,
            module,
            numbers.__getitem__,
            keep_original_order=True,
            keep_original_input_name=False,
            tuple_return=True,
        )
