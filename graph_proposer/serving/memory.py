"""Whether the memory that the graphs read is still the memory that vLLM uses."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from graph_proposer.draft.weights import HeadWeights


def addresses(model: nn.Module) -> list[int]:
    """Of all its tensors, since a graph also reads those of a layer that it calls whole."""
    return [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]


def has_stale_copy(weights: HeadWeights, borrowed_again: HeadWeights) -> bool:
    """A few small tensors are derived at each borrowing, such as a norm's 1 + weight."""
    pairs = zip(weights.tensors(), borrowed_again.tensors(), strict=True)
    return any(old.data_ptr() != new.data_ptr() and not torch.equal(old, new) for old, new in pairs)


def lies_within(cache: Any, known: Any) -> bool:
    """Each is a tensor or a pair. On CUDA, vLLM binds a new view of the same memory once it has sized the cache."""
    if cache is known:
        return True
    if not isinstance(cache, Tensor):
        return all(map(lies_within, cache, known))
    new, old = ((each.data_ptr(), each.shape[1:], each.stride()) for each in (cache, known))
    return new == old and len(cache) <= len(known)
