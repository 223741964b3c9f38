"""Triton launches with no device. Graphs record them, and our own kernels run their source on numpy.

That is some twenty times quicker than Triton's interpreter, and unlike it refuses an address outside the tensor.
test_kernels.py holds both to plain torch.
"""

from functools import cache, partial
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpretedFunction

from tests.ascend.support import stand_in
from tests.support.specializations import specialization

OURS = "graph_proposer.kernels.npu."
settings = SimpleNamespace(interpret=False)
compiled = set()  # each specialization of our kernels that a device would have compiled by now


class Values(np.ndarray):
    def to(self, dtype):
        return self.astype(dtype)


def values(x):
    return np.asarray(x).view(Values)


class Pointer:
    def __init__(self, memory, index):
        self.memory, self.index = memory, index  # bfloat16, which numpy lacks, is held as its bits

    @staticmethod
    def to_start_of(tensor):
        extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        flat = tensor.detach().as_strided([extent if tensor.numel() else 0], [1])
        return Pointer((flat.view(torch.uint16) if tensor.dtype == torch.bfloat16 else flat).numpy(), 0)

    @property
    def dtype(self):
        return SimpleNamespace(element_ty=np.float32 if self.memory.dtype == np.uint16 else self.memory.dtype)

    def __add__(self, offset):
        return Pointer(self.memory, self.index + offset)

    def indices(self, mask):
        index = np.asarray(self.index if mask is None else self.index[mask])
        if index.size and index.min() < 0:  # numpy refuses those past the end
            raise IndexError("an address before the tensor")
        return index


def load(pointer, mask=None, other=np.nan):
    found = pointer.memory[pointer.indices(mask)]
    if found.dtype == np.uint16:
        found = (found.astype(np.uint32) << 16).view(np.float32)
    if mask is None:
        return values(found)
    padded = np.full(mask.shape, other, found.dtype)
    padded[mask] = found
    return values(padded)


def store(pointer, value, mask=None):
    value = np.asarray(value if mask is None else value[mask])
    if pointer.memory.dtype == np.uint16:
        value = torch.from_numpy(value).bfloat16().view(torch.uint16).numpy()
    pointer.memory[pointer.indices(mask)] = value


def reduce(x, axis, combine):
    """A tile's sides are powers of two."""
    while x.shape[axis] > 1:
        x = combine(*np.split(x, 2, axis))
    return x.squeeze(axis)


_language = SimpleNamespace(
    **{name: getattr(np, name) for name in ("float32", "int32", "int64", "sum", "exp", "sqrt", "broadcast_to")},
    max=np.max,
    argmax=lambda x, axis: values(x.argmax(axis)),
    reduce=reduce,
    minimum=lambda a, b: values(np.minimum(a, b)),
    load=load,
    log=np.log,
    reshape=np.reshape,
    trans=np.transpose,
    dot=lambda a, b: a.astype(np.float32) @ b.astype(np.float32),
    store=store,
    arange=lambda start, stop: values(np.arange(start, stop)),
    where=lambda *args: values(np.where(*args)),
    full=lambda *args: values(np.full(*args)),
    maximum=lambda a, b, propagate_nan=None: np.maximum(a, b),
    PropagateNan=SimpleNamespace(ALL=None),
)


@cache
def _on_numpy(function):
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    helpers = {name: _on_numpy(each.fn) for name, each in used.items() if isinstance(each, InterpretedFunction)}
    return FunctionType(function.__code__, helpers | {"tl": _language})


def _run_on_numpy(function, grid, args, constants):
    args = [Pointer.to_start_of(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    _language.num_programs = grid.__getitem__
    with np.errstate(all="ignore"):  # a rejected row may hold NaN
        for program in reversed(range(*grid)):  # a device keeps no order, and the interpreter goes forwards
            _language.program_id = (program,).__getitem__
            _on_numpy(function)(*args, **constants)


def install():
    interpret = InterpretedFunction.run

    def run(kernel, *args, grid, warmup, **constants):
        if kernel.fn.__module__.startswith("graph_proposer."):
            compiled.add(specialization(kernel, args, constants))
        if kernel.fn.__module__.startswith(OURS) and not settings.interpret:
            stand_in.launch_unseen(kernel.fn.__name__, partial(_run_on_numpy, kernel.fn, grid, args, constants))
        else:
            interpret(kernel, *args, grid=grid, warmup=warmup, **constants)

    def execute(executor, *args, _execute=GridExecutor.__call__, **kwargs):
        stand_in.launch_unseen(executor.fn.__name__, partial(_execute, executor, *args, **kwargs))

    InterpretedFunction.run, GridExecutor.__call__ = run, execute
