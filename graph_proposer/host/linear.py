"""Runs the target's linear layers on packed weights.

The default BLAS can take five times as long for k + 1 rows as for one. On an accelerator they cost the same, and
that is the premise of speculative decoding.
"""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from graph_proposer.draft.cpu_operators import PackedLinear
from graph_proposer.draft.operators import Dense


def _pack(layer: Any) -> None:
    packed = PackedLinear(Dense(layer.weight.data), int8=False)

    def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return packed(x) if bias is None else packed(x) + bias

    layer.quant_method.apply = apply


def pack_linears(model: nn.Module) -> None:
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(layer, LinearBase | ParallelLMHead) and isinstance(
            method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod
        ):
            _pack(layer)
