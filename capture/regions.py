"""Compiles a deep model's graph layer by layer, each distinct layer once.

A compiler's time grows with the graph, and a draft of thirty layers has ninety in a round of three steps.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
# Takes a module, the inputs that it will run on, and how many times it occurs in the graph.
Compiler = Callable[[fx.GraphModule, list[Tensor], int], Compiled]

# A region ends after one of these. Each layer has one, so all but the first and last layers of a step come out alike.
_CUTS = torch.ops.aten.softmax, torch.ops.aten._softmax


class Region(NamedTuple):
    module: fx.GraphModule
    inputs: list[fx.Node]  # of the whole graph, as are `outputs`
    outputs: list[fx.Node]

    @property
    def kind(self) -> tuple[object, ...]:
        return self.module.code, *(node.meta["shape"] for node in self.inputs)


def compile_regions(module: fx.GraphModule, inputs: list[Tensor], compiler: Compiler) -> Compiled | None:
    """None if too little repeats, and the graph is better compiled whole. Otherwise this runs it once."""
    regions = _split(module.graph)
    repeats = Counter(region.kind for region in regions)
    if len(regions) < 2 * len(repeats):
        return None

    driver, compiled = fx.Graph(), dict[object, Compiled]()
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    nodes = {node: driver.placeholder(node.name) for node in values}
    for region in regions:
        # What the compiled regions before it really return, since a compiler may choose other strides than eager.
        arguments = [values[node] for node in region.inputs]
        key = region.kind, *map(_layout, arguments)
        if key not in compiled:
            compiled[key] = compiler(region.module, arguments, repeats[region.kind])
        values.update(zip(region.outputs, compiled[key](arguments), strict=True))
        call = driver.call_function(_named(compiled[key]), ([nodes[node] for node in region.inputs],))
        for index, node in enumerate(region.outputs):
            nodes[node] = driver.call_function(operator.getitem, (call, index))
    driver.output(fx.map_arg(module.graph.output_node().args[0], nodes.__getitem__))
    return uncompiled(fx.GraphModule({}, driver))


def uncompiled(module: fx.GraphModule) -> Compiled:
    return lambda tensors: module.forward(*tensors)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, *(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _named(function: Compiled) -> Callable[..., Any]:
    """A graph can call only what has a name."""

    def region(tensors: list[Tensor]) -> Sequence[Tensor]:
        return function(tensors)

    return region


def _split(graph: fx.Graph) -> list[Region]:
    groups: list[list[fx.Node]] = [[]]
    for node in graph.nodes:
        if node.op == "call_function":
            groups[-1].append(node)
            if getattr(node.target, "overloadpacket", None) in _CUTS:
                groups.append([])
    return [_region(group) for group in groups if group]


def _region(members: list[fx.Node]) -> Region:
    """Its names start afresh, so that two regions that do the same have the same code."""
    graph, inside = fx.Graph(), set(members)
    inputs = list(dict.fromkeys(used for node in members for used in node.all_input_nodes if used not in inside))
    outputs = [node for node in members if any(user not in inside for user in node.users)]
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in members:
        copies[node] = graph.create_node(
            node.op, node.target, *fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        )
    graph.output(tuple(copies[node] for node in outputs))
    return Region(fx.GraphModule({}, graph), inputs, outputs)
