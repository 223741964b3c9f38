"""Runs a simple Triton kernel's own source on plain numpy, without the interpreter's type system.

That suits kernels that only copy values and count with non-negative integers: nothing here wraps or rounds.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import product
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from graph_proposer.host import clock

# Kernels also follow addresses that they read from tables, so a pointer is an index into the whole address space.
_FIRST_ADDRESS = 8
_ADDRESS_SPACE = memoryview((ctypes.c_byte * (1 << 57)).from_address(_FIRST_ADDRESS))
_MEMORY = {size: np.frombuffer(_ADDRESS_SPACE, f"i{size}") for size in (1, 2, 4, 8)}  # floats are copied as bits


class _Pointer:
    __slots__ = ("index", "itemsize")

    def __init__(self, itemsize: int, index: Any) -> None:
        self.itemsize = itemsize
        self.index = index

    def __add__(self, offset: Any) -> "_Pointer":
        return _Pointer(self.itemsize, self.index + offset)

    def __sub__(self, offset: Any) -> "_Pointer":
        return _Pointer(self.itemsize, self.index - offset)


class _Integer(int):
    """A loaded scalar. Kernels cast those with `to`, which changes nothing here."""

    def to(self, itemsize: int) -> int:
        return self


def _point_at(address: int, itemsize: int) -> _Pointer:
    return _Pointer(itemsize, (address - _FIRST_ADDRESS) // itemsize)


def _load(pointer: _Pointer, mask: Any = None, other: int = 0) -> Any:
    if mask is None:
        return _Integer(_MEMORY[pointer.itemsize][pointer.index])
    values = np.full(pointer.index.shape, other)
    values[mask] = _MEMORY[pointer.itemsize][pointer.index[mask]]
    return values


def _store(pointer: _Pointer, values: Any, mask: Any = None) -> None:
    if mask is None:
        _MEMORY[pointer.itemsize][pointer.index] = values
    else:
        _MEMORY[pointer.itemsize][pointer.index[mask]] = values[mask] if np.ndim(values) else values


_LANGUAGE = {
    "load": _load,
    "store": _store,
    "arange": np.arange,
    "range": range,
    "where": np.where,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "int32": 4,  # a type is its size in bytes
    "int64": 8,
    "pointer_type": lambda itemsize: itemsize,
    "cast": _point_at,
    "multiple_of": lambda value, alignment: value,
}


def _with_language(language: SimpleNamespace, kernel: InterpretedFunction) -> Callable[..., Any]:
    """Returns the kernel's Python function, with `language` as `tl` in it and in the helpers that it calls."""
    source = kernel.fn
    used = {name: source.__globals__.get(name) for name in source.__code__.co_names}
    helpers = {name: _with_language(language, x) for name, x in used.items() if isinstance(x, InterpretedFunction)}
    return FunctionType(source.__code__, source.__globals__ | helpers | {"tl": language}, argdefs=source.__defaults__)


class NumpyKernel:
    def __init__(self, kernel: InterpretedFunction) -> None:
        self._language = SimpleNamespace(**_LANGUAGE)
        self._program = _with_language(self._language, kernel)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self.launch, grid)

    @clock.emulating()
    def launch(self, grid: tuple[int, ...], *args: Any, num_warps: int = 1, **constants: Any) -> None:
        pointers = [_point_at(x.data_ptr(), x.itemsize) if isinstance(x, Tensor) else x for x in args]
        self._language.num_programs = grid.__getitem__
        for program_ids in product(*map(range, grid)):
            self._language.program_id = program_ids.__getitem__
            self._program(*pointers, **constants)
