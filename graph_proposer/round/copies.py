"""Several small copies in one launch."""

from collections.abc import Iterable

import torch
from torch import Tensor


def copy_together(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each integer source into its contiguous target. A pair is (target, source).

    On CUDA and Ascend, `_foreach_copy_` is one launch if all tensors have one dtype and each pair has one layout. So
    such pairs are copied as 32-bit words, and any other pair by itself.
    """
    targets, sources = [], []
    for target, source in pairs:
        if (target.dtype, target.shape, target.stride()) == (source.dtype, source.shape, source.stride()):
            targets.append(target.view(torch.int32))
            sources.append(source.view(torch.int32))
        else:
            target.copy_(source)
    if targets:
        torch._foreach_copy_(targets, sources)
