"""Runs a function once and writes down its operators, as a module for a compiler.

Every start-up traces, since the trace is the key to the compile cache. make_fx would take ten times as long, working
out metadata that the compiler works out again.
"""

import operator
from collections.abc import MutableMapping

from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from graph_proposer.capture.backend import BuffersT, Function, HostLengths
from graph_proposer.capture.host_sync import Args, Kwargs, forbid_host_sync


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.inputs: list[Tensor] = []
        self._nodes: MutableMapping[Tensor, fx.Node] = WeakIdKeyDictionary()
        self._first_call: fx.Node | None = None

    def node_of(self, tensor: Tensor) -> fx.Node:
        """Returns the tensor's node. One that no operator made becomes an input: the compiler would copy a constant."""
        if tensor not in self._nodes:
            with self.graph.inserting_before(self._first_call or self.graph._root):
                self._bind(tensor, self.graph.placeholder(f"input_{len(self.inputs)}"))
            self.inputs.append(tensor)
        return self._nodes[tensor]

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        node = self.graph.call_function(func, *tree_map_only(Tensor, self.node_of, (args, kwargs or {})))
        self._first_call = self._first_call or node
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self._bind(result, node)
        else:
            for index, part in enumerate(result or ()):
                self._bind(part, self.graph.call_function(operator.getitem, (node, index)))
        return result

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[tensor] = node
        node.meta["shape"] = tensor.shape


def trace(
    function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths
) -> tuple[fx.GraphModule, list[Tensor]]:
    """Returns the module and its inputs: the buffers, and what the function closes over, such as the weights."""
    with _Tracer() as tracer, forbid_host_sync():
        outputs = function(buffers, host_lengths)
    tracer.graph.output(tuple(map(tracer.node_of, outputs)))
    return fx.GraphModule({}, tracer.graph), tracer.inputs
