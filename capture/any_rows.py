"""Makes one graph for any number of rows, out of the traces of a function on two rows and on three.

Whatever integer differs between the two is a size, and is linear in the rows. Tracing with symbolic sizes would find
the same, but it takes seconds, and every start-up traces.
"""

import operator
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from graph_proposer.capture.backend import BuffersT, Function
from graph_proposer.capture.trace import trace

TRACED_ROWS = 2, 3  # torch treats a size of one apart


class Size(NamedTuple):
    """A size, as slope * rows + offset."""

    slope: int
    offset: int

    @staticmethod
    def through(first: int, second: int) -> "Size":
        return Size(second - first, first - (second - first) * TRACED_ROWS[0])

    def at(self, rows: int) -> int:
        return self.slope * rows + self.offset


class AnyRows(NamedTuple):
    """Each node's `meta["shape"]` is a tuple of Size."""

    module: fx.GraphModule
    inputs: list[Tensor]  # those of the first trace
    has_rows: list[bool]  # for each input

    def inputs_for(self, rows: int) -> list[Tensor]:
        return [_leading(x, rows) if has_rows else x for x, has_rows in zip(self.inputs, self.has_rows, strict=True)]


def trace_for_any_rows(function: Function[BuffersT], buffers: BuffersT) -> AnyRows | None:
    """`buffers` must be the leading rows of allocations that have at least three.

    Returns None if the function does more for another number of rows than to change its sizes.
    """
    samples = [type(buffers)(*(_leading(each, rows) for each in buffers)) for rows in TRACED_ROWS]
    (module, inputs), (other, other_inputs) = (trace(function, each, [0] * len(each[0])) for each in samples)
    nodes, other_nodes = list(module.graph.nodes), list(other.graph.nodes)
    if _operators(module) != _operators(other):
        return None
    # Many rows may take another path, as a reader does to keep within its memory.
    rows = len(buffers[0])
    if rows > TRACED_ROWS[-1] and _operators(module) != _operators(trace(function, buffers, [0] * rows)[0]):
        return None
    pairs = list(zip(inputs, other_inputs, strict=True))
    if not all(_differ_only_in_rows(*pair) for pair in pairs):
        return None
    graph = AnyRows(module, inputs, [x.shape != second.shape for x, second in pairs])
    input_with_rows = nodes[graph.has_rows.index(True)]  # the inputs are the first nodes
    if not all(_generalize(node, second, input_with_rows) for node, second in zip(nodes, other_nodes, strict=True)):
        return None
    module.recompile()
    return graph


def _operators(module: fx.GraphModule) -> list[object]:
    return [node.target for node in module.graph.nodes]


def _leading(x: Tensor, rows: int) -> Tensor:
    """Unlike a slice, it may take more rows of the allocation than `x` has."""
    return x.as_strided((rows, *x.shape[1:]), x.stride())


def _differ_only_in_rows(x: Tensor, second: Tensor) -> bool:
    is_same_memory = (x.data_ptr(), x.shape[1:], x.stride()) == (second.data_ptr(), second.shape[1:], second.stride())
    return is_same_memory and (x.shape == second.shape or (len(x), len(second)) == TRACED_ROWS)


def _generalize(node: fx.Node, second: fx.Node, input_with_rows: fx.Node) -> bool:
    """Has `node` compute its sizes from the rows of `input_with_rows`.

    `second` is the same node of the second trace. Returns False if the two differ in more than their sizes.
    """
    if "shape" in node.meta:
        node.meta["shape"] = tuple(map(Size.through, node.meta["shape"], second.meta["shape"]))
    leaves, layout = tree_flatten((node.args, node.kwargs))
    second_leaves, second_layout = tree_flatten((second.args, second.kwargs))
    if layout != second_layout:
        return False
    for index, (leaf, other) in enumerate(zip(leaves, second_leaves, strict=True)):
        if str(leaf) == str(other):
            continue
        if type(leaf) is not int or type(other) is not int:
            return False
        # Right before its use, so that no size crosses from one region of a deep model into the next.
        with node.graph.inserting_before(node):
            leaves[index] = _size(node.graph, input_with_rows, Size.through(leaf, other))
        node.args, node.kwargs = tree_unflatten(leaves, layout)
    return True


def _size(graph: fx.Graph, input_with_rows: fx.Node, size: Size) -> fx.Node:
    result = graph.call_function(torch.ops.aten.sym_size.int, (input_with_rows, 0))
    if size.slope != 1:
        result = graph.call_function(operator.mul, (result, size.slope))
    return graph.call_function(operator.add, (result, size.offset)) if size.offset else result
