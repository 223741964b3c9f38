"""Runs a simple Triton kernel's own source on plain numpy, without the interpreter's type system.

That suits kernels that only copy values and work with integers. Every integer has 64 bits here, and nothing rounds.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import product
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from triton.language import constexpr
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


class _PointerType(NamedTuple):
    itemsize: int


class _Integer(int):
    """A scalar. Kernels cast those with `to`, which changes nothing here."""

    def to(self, dtype: type) -> "_Integer":
        return self


class _Block(np.ndarray[Any, Any]):
    def to(self, dtype: type) -> Any:
        return self.astype(np.float32 if dtype is np.float32 else np.int64)


def _of_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: np.asarray(function(*args, **kwargs)).view(_Block)


def _point_at(address: int, itemsize: int) -> _Pointer:
    return _Pointer(itemsize, (address - _FIRST_ADDRESS) // itemsize)


def _cast(value: int, dtype: Any) -> _Pointer | int:
    return _point_at(value, dtype.itemsize) if isinstance(dtype, _PointerType) else value


def _load(pointer: _Pointer, mask: Any = True, other: int = 0) -> Any:
    memory, index = _MEMORY[pointer.itemsize], pointer.index
    if not np.ndim(index):
        return _Integer(memory[index] if mask else other)
    values = np.full(index.shape, other).view(_Block)
    values[mask] = memory[index[mask]]
    return values


def _store(pointer: _Pointer, values: Any, mask: Any = True) -> None:
    memory, index = _MEMORY[pointer.itemsize], pointer.index
    if np.result_type(values).kind == "f":
        values = np.asarray(values, np.float32).view(np.int32)
    if np.ndim(index):
        memory[index[mask]] = values[mask] if np.ndim(values) else values
    elif mask:
        memory[index] = values


_LANGUAGE = {
    "load": _load,
    "store": _store,
    "arange": _of_blocks(np.arange),
    "zeros": _of_blocks(lambda shape, dtype: np.zeros(shape, np.int64)),
    "zeros_like": _of_blocks(np.zeros_like),
    "full": _of_blocks(lambda shape, value, dtype: np.full(shape, value)),
    "where": _of_blocks(np.where),
    "sum": _of_blocks(np.add.reduce),
    "max": _of_blocks(np.maximum.reduce),
    "cumsum": np.cumsum,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "range": range,
    "static_range": range,
    "int32": np.int32,
    "int64": np.int64,
    "float32": np.float32,
    "pointer_type": lambda dtype: _PointerType(np.dtype(dtype).itemsize),
    "cast": _cast,
    "multiple_of": lambda value, alignment: value,
}


def _with_language(language: SimpleNamespace, kernel: InterpretedFunction) -> Callable[..., Any]:
    """Returns the kernel's Python function, with `language` as `tl` in it and in the helpers that it calls."""
    source = kernel.fn
    used = {name: source.__globals__.get(name) for name in source.__code__.co_names}
    helpers = {name: _with_language(language, x) for name, x in used.items() if isinstance(x, InterpretedFunction)}
    constants = {name: x.value for name, x in used.items() if isinstance(x, constexpr)}
    names = source.__globals__ | helpers | constants | {"tl": language}
    return FunctionType(source.__code__, names, argdefs=source.__defaults__)


class NumpyKernel:
    def __init__(self, kernel: InterpretedFunction) -> None:
        self._language = SimpleNamespace(**_LANGUAGE)
        self._program = _with_language(self._language, kernel)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self.launch, grid)

    @clock.emulating()
    def launch(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        constants = {name: x for name, x in constants.items() if name not in ("num_warps", "num_stages")}
        pointers = [_point_at(x.data_ptr(), x.itemsize) if isinstance(x, Tensor) else x for x in args]
        self._language.num_programs = grid.__getitem__
        for program_ids in product(*map(range, grid)):
            self._language.program_id = [_Integer(each) for each in program_ids].__getitem__
            self._program(*pointers, **constants)
