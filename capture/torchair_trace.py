"""Flattens a function into the module that torchair compiles.

torchair's disk cache checks no guards, so everything that the graph depends on must be in its code or its inputs.
"""

from hashlib import sha256
from typing import NamedTuple

from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from graph_proposer.capture.acl_attention import (
    ATTENTION,
    LENGTHS,
    Cut,
    Options,
    SubstituteAttention,
    attention_lengths,
)
from graph_proposer.capture.backend import BuffersT, Function, HostLengths


class Trace(NamedTuple):
    module: fx.GraphModule  # forward(lengths, *tensors)
    tensors: list[Tensor]  # the buffers, then what the function closes over, such as weights and the cache

    def digest(self, *environment: object) -> str:
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in self.tensors]
        return sha256(repr((self.module.code, layouts, environment)).encode()).hexdigest()[:32]


def trace(function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths, attention: OpOverload) -> Trace:
    """Returns a module in which `attention` replaces each attention call, with the first input as its lengths."""

    def checked(tensors: tuple[Tensor, ...], options: Options, cut: Cut | None) -> tuple[Tensor, Tensor]:
        if cut:
            raise ValueError("torchair gives every attention call the host's lengths, so none can read less.")
        out, lse = ATTENTION(*tensors, **options, **{LENGTHS: attention_lengths(host_lengths)})
        return out, lse

    def flat(*tensors: Tensor) -> list[Tensor]:
        with SubstituteAttention(host_lengths, checked):
            return list(function(type(buffers)(*tensors), host_lengths))

    traced = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*buffers)
    graph = fx.Graph()
    tensors: list[Tensor] = list(buffers)
    lengths = graph.placeholder("lengths")
    nodes = {node: graph.placeholder(node.name) for node in traced.graph.find_nodes(op="placeholder")}
    closed_over: dict[str, fx.Node] = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        if node.target not in closed_over:
            closed_over[node.target] = graph.placeholder(f"closure_{len(closed_over)}")
            tensors.append(getattr(traced, node.target))
        nodes[node] = closed_over[node.target]
    graph.output(graph.graph_copy(traced.graph, nodes))
    for node in graph.find_nodes(op="call_function", target=ATTENTION.default):
        node.target = attention
        node.update_kwarg(LENGTHS, lengths)
    module = fx.GraphModule({}, graph)
    graph.eliminate_dead_code()
    module.recompile()
    # New handles on the same memory, so that marks meant for the compiler stay off the owner's tensors.
    return Trace(module, [tensor.detach() for tensor in tensors])
