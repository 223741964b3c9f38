"""Runs the target's linear layers on packed weights.

The default BLAS can take five times as long for k + 1 rows as for one. On an accelerator they cost the same, and
that is the premise of speculative decoding.
"""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from graph_proposer.engine.loading.weight_watch import WeightWatch
from graph_proposer.round.operators.cpu import CpuOperators
from graph_proposer.round.operators.portable import Dense, Layer


class PackedTarget:
    """Keeps a packed copy of each of the target's unquantized layers, and packs again after a weight update.

    A draft may share layers with the target, so an update of the draft counts too.
    """

    def __init__(self, target: nn.Module, draft: nn.Module | None) -> None:
        self._watch = WeightWatch(target, draft)
        self._packed: dict[nn.Module, Layer] = {}
        for layer in target.modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(layer, LinearBase | ParallelLMHead) and isinstance(
                method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod
            ):
                self._layer(layer)
                method.apply = self._apply

    def _apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self._layer(layer)(x)
        return product if bias is None else product + bias

    def _layer(self, layer: Any) -> Layer:
        # No graph holds these copies: the host reruns the target's Python. So they are simply made again.
        if self._watch.take_change():
            self._packed.clear()
        if layer not in self._packed:
            self._packed[layer] = CpuOperators().linear(Dense(layer.weight.data))
        return self._packed[layer]
