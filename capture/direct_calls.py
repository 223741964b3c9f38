"""Lets a graph that Inductor has compiled call our CPU kernels as C functions, and not through torch's dispatcher."""

from torch import fx
from torch._ops import OpOverload

_C_TYPES = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t"}


def direct_calls(module: fx.GraphModule) -> dict[OpOverload, list[str]]:
    """The C declaration of each of our operators in the graph. kernels/cpu.cpp has the definitions."""
    operators = (node.target for node in module.graph.nodes if isinstance(node.target, OpOverload))
    return {each: [_declaration(each)] for each in operators if each.namespace == "graph_proposer"}


def _declaration(operator: OpOverload) -> str:
    schema = operator._schema
    parameters = [_C_TYPES[str(each.type)] for each in schema.arguments] + ["AtenTensorHandle*"] * len(schema.returns)
    return f"AOTITorchError aoti_torch_cpu_{operator._opname}({', '.join(parameters)})"
