"""Counts the kernels that an NPU would launch, in graphs and outside them, by the same rules for any speculator.

An operator is one launch, and a view or an allocation none. Some bring more, which torch's dispatcher does not show:
CANN copies a strided input, casts an input of another dtype, and casts the int32 indices of `max` and `argmax`.
"""

from collections import Counter
from functools import partial
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten, npu = torch.ops.aten, torch.ops.npu
_FREE = {
    *(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.lift_fresh, aten._unsafe_view),
    *(aten.resize_, aten._local_scalar_dense, npu._npu_fused_infer_attention_score_get_max_workspace),
    npu._npu_format_cast,  # of an activation, which has that format already
}
# These take strides as they are: a copy is the gathering itself, and the rest are how vllm-ascend reaches its cache.
_TAKE_STRIDES = {aten.copy_, aten.clone, npu.npu_scatter_pa_kv_cache, npu.npu_fused_infer_attention_score}
_MATMULS = {aten.mm, aten.addmm, aten.bmm}  # which take a transposed operand
_INDEX_RESULTS = {aten.max.dim, aten.argmax.default}
_counting, _on_device = [], WeakSet()


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storages(tree):
    return [tensor.untyped_storage() for tensor in tensors(tree)]


def parts_of(operator):
    """A way to run an operator that is only a name for others: a composite of torch's, or Python of vLLM's."""
    if operator.namespace == "vllm":
        return partial(operator._op_dk, torch._C.DispatchKey.CPU)
    is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    if operator.namespace == "aten" and is_composite:
        return partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    return None


def copied_inputs(operator, inputs):
    """The strided ones, which CANN makes contiguous first."""
    family = operator.overloadpacket
    if operator.is_view or family in _FREE or family in _TAKE_STRIDES:
        return []
    strided = (x for x in inputs if not x.is_contiguous() and 0 not in x.stride())
    return [x for x in strided if not (family in _MATMULS and x.mT.is_contiguous())]


def cost(operator, args, kwargs):
    """Launches by name."""
    family, inputs = operator.overloadpacket, tensors((args, kwargs))
    if operator.is_view or family in _FREE or (inputs and not any(tensor.numel() for tensor in inputs)):
        return Counter()
    if family is aten.copy_ and inputs[0].is_set_to(inputs[1]):  # torch returns at once
        return Counter()
    if family is aten._foreach_copy_:  # torch_npu copies in one launch only what has one dtype and one layout
        are_alike = len({x.dtype for x in inputs}) == 1 and all(x.is_contiguous() for x in inputs)
        return Counter({"_foreach_copy_": 1 if are_alike else len(args[0])})
    found = Counter({family.__name__: 1, "hidden copies": len(copied_inputs(operator, inputs))})
    if torch.Tag.pointwise in operator.tags or family is aten.cat:
        operands = inputs[1:] if family is aten.where else inputs
        is_comparison = family in (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne)
        found["hidden casts"] += len({x.dtype for x in (tensors(args) if is_comparison else operands)}) - 1
    found["hidden casts"] += operator in _INDEX_RESULTS
    return found


def note_eager(name, count):
    for counter in _counting:
        counter.eager[name] += count


def note_replay(steps):
    for counter in _counting:
        counter.replayed += steps


def put_on_device(tree):
    _on_device.update(storages(tree))


def allocated_on_device():
    return WeakSet(_on_device)


class Launches(TorchDispatchMode):
    """Of the code that runs under it. Here the host's tensors look like the device's.

    So with `has_host_tensors`, an operator counts only if it touches what is known to be on the device.
    """

    def __init__(self, has_host_tensors=False):
        super().__init__()
        self.eager, self.replayed, self._has_host_tensors = Counter(), [], has_host_tensors

    @property
    def in_graphs(self):
        total = Counter()
        for step in self.replayed:
            step = getattr(step, "captured", step)  # a task
            if hasattr(step, "operator"):
                total += self._cost_on_device(step.operator, step.args, step.kwargs, step.results)
            else:
                total[step.name] += step.count
        return +total

    def __enter__(self):
        _counting.append(self)
        return super().__enter__()

    def __exit__(self, *error):
        _counting.remove(self)
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if run := parts_of(func):
            super().__enter__()
            try:
                return run(*args, **kwargs)
            finally:
                super().__exit__(None, None, None)
        result = func(*args, **kwargs)
        self.eager += self._cost_on_device(func, args, kwargs, result)
        return result

    def _cost_on_device(self, operator, args, kwargs, result):
        if self._has_host_tensors and not any(each in _on_device for each in storages((args, kwargs, result))):
            return Counter()
        put_on_device(result)
        return cost(operator, args, kwargs)
