"""What it takes to use vLLM's layers and parameters outside one of vLLM's own steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context


@contextmanager
def forward_context(vllm_config: Any, num_tokens: int) -> Iterator[None]:
    """Every rank's number of tokens is given, so entering the context is no collective."""
    sizes = torch.tensor([num_tokens] * vllm_config.parallel_config.data_parallel_size, dtype=torch.int32, device="cpu")
    with set_forward_context(None, vllm_config, num_tokens, sizes if len(sizes) > 1 else None, skip_compiled=True):
        yield


def tensor_of(parameter: Tensor) -> Tensor:
    """Returns the same memory as a plain tensor, since tracers fail on vLLM's parameter subclasses."""
    return parameter.data.as_subclass(torch.Tensor)
