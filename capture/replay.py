"""A device graph's rules on a CPU, for tests: it makes the bugs of graph capture show without a device.

Operators are recorded once and rerun on the same addresses. Python does not run again, so a rebound tensor or a
changed Python value goes unseen, and a host sync raises during capture.
"""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Outputs, Replay
from graph_proposer.capture.host_sync import Args, Kwargs, forbid_host_sync

T = TypeVar("T")


class Launch(NamedTuple):
    operator: OpOverload
    args: Args
    kwargs: dict[str, object]
    results: list[object]  # empty if the operator writes into its arguments

    def rerun(self) -> None:
        fresh = self.operator(*self.args, **self.kwargs)
        for kept, value in zip(self.results, tree_leaves(fresh), strict=False):
            if isinstance(kept, Tensor):
                kept.copy_(value)


def _pinned(tree: T) -> T:
    """Returns new handles on the tensors' memory, which a later `tensor.data = ...` cannot redirect."""
    handles: T = tree_map_only(Tensor, Tensor.detach, tree)
    return handles


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[Launch] = []

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not func.is_view and torch.Tag.inplace_view not in func.tags:  # a view launches nothing
            results = [] if func._schema.is_mutable else tree_leaves(result)
            self.launches.append(Launch(func, _pinned(args), _pinned(kwargs), _pinned(results)))
        return result


class ReplayBackend(Backend):
    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        with Recorder() as recorder, forbid_host_sync():
            outputs = function(buffers, host_lengths)

        @torch.inference_mode()
        def replay(host_lengths: HostLengths) -> Outputs:
            for launch in recorder.launches:
                launch.rerun()
            return outputs

        return replay
