"""Two of vLLM's CUDA operators, which its block drafts call by name and not through a layer."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def _rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """`weight` is [width], or [len(x), width] to give each of the first dimension's entries its own."""
    if weight.dim() == 2:
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    torch.mul(F.rms_norm(x, x.shape[-1:], eps=eps), weight, out=out)


def _rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin: Tensor, is_neox: bool
) -> None:
    rotated = RotaryEmbedding.forward_static(positions, query, key, head_size, cos_sin.shape[1], cos_sin, is_neox)
    for given, result in zip((query, key), rotated, strict=True):
        if given is not None:
            given.copy_(result)


def install() -> None:
    _custom_ops.rms_norm = _rms_norm
    _custom_ops.rotary_embedding = _rotary_embedding
