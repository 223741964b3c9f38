"""Makes any tensor function one operator, which a tracer records and does not look into.

That is how a graph holds a layer whose kernels launch outside torch's dispatcher, or that reads Python state.
"""

from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_LIVE: WeakValueDictionary[int, "Opaque"] = WeakValueDictionary()


@torch.library.custom_op("capture::opaque", mutates_args=())
def _call(handle: Tensor, arguments: list[Tensor], like: Tensor) -> Tensor:
    # The result is copied, because the compiler counts on a new tensor with the strides that it planned.
    return like.new_empty(like.shape).copy_(_LIVE[int(handle)].function(*arguments))


@_call.register_fake
def _(handle: Tensor, arguments: list[Tensor], like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


class Opaque:
    """The result has the first argument's two leading dimensions, then `trailing`. Keep this alive with the graph."""

    def __init__(self, function: Callable[..., Tensor], trailing: tuple[int, ...], dtype: torch.dtype) -> None:
        self.function = function
        self._trailing = trailing
        self._dtype = dtype
        # As a tensor, the handle is an input of the graph. So another process can reuse the compiled code.
        self._handle = torch.tensor([id(self)], device="cpu")
        _LIVE[id(self)] = self

    def __call__(self, *arguments: Tensor) -> Tensor:
        like = arguments[0].new_empty(*arguments[0].shape[:2], *self._trailing, dtype=self._dtype)
        result: Tensor = _call(self._handle, list(arguments), like)
        return result
