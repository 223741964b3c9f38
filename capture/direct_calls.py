"""Lets a graph that Inductor has compiled call our CPU kernels as C functions, and not through torch's dispatcher."""

from torch import fx
from torch._ops import OpOverload

KERNEL_LIBRARY = "libgraph_proposer_kernels.so"  # the library's name once it is loaded, wherever its file was
_C_TYPES = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t", "float": "double"}


def direct_calls(module: fx.GraphModule) -> dict[OpOverload, list[str]]:
    """Returns a C++ declaration for each of our operators in the graph. kernels/cpu/operators.cpp defines them."""
    operators: list[OpOverload] = [node.target for node in module.graph.nodes if is_direct_call(node)]
    return {each: [_declaration(each)] for each in operators}


def is_direct_call(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "graph_proposer"


def _declaration(operator: OpOverload) -> str:
    """Returns the declaration of a function pointer, which the graph looks up as it loads.

    The linker would need the kernels' file, which may be gone. Loading them with RTLD_GLOBAL would also expose all of
    torch's symbols, its BLAS among them, to every library that comes later.
    """
    name = f"aoti_torch_cpu_{operator._opname}"
    schema = operator._schema
    parameters = [_C_TYPES[str(each.type)] for each in schema.arguments] + ["AtenTensorHandle*"] * len(schema.returns)
    address = f'dlsym(dlopen("{KERNEL_LIBRARY}", RTLD_LAZY | RTLD_NOLOAD), "{name}")'
    return f"const auto {name} = reinterpret_cast<AOTITorchError (*)({', '.join(parameters)})>({address})"
