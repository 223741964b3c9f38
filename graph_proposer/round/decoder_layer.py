"""A decoder layer, cut open at its attention. Activations are [num_reqs, length, width]."""

from functools import partial

from torch import Tensor

from graph_proposer.round.operators.portable import Layer, Operators
from graph_proposer.round.projection import Projection
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.sharding import column_parallel, row_parallel
from graph_proposer.round.weights import HeadWeights, LayerWeights


class DecoderLayer:
    def __init__(self, weights: LayerWeights, head: HeadWeights, operators: Operators, ranks: RankGroup) -> None:
        self.weights, self._operators, self._eps = weights, operators, head.eps
        self.qkv = Projection(weights, head, operators)
        self._input_norm = self._norm(weights.input_layernorm)
        self._o_proj = row_parallel(weights.o_proj, operators, ranks)
        self._mlp = weights.experts or _dense_mlp(weights, operators, ranks)

    def before_attention(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The input of `qkv`, and the residual. The first layer has none to add yet."""
        if residual is None or self.weights.input_layernorm is None:
            x = x if residual is None else x + residual
            return self._input_norm(x), x
        return self._operators.add_rms_norm(x, residual, self.weights.input_layernorm, self._eps)

    def after_attention(self, attended: Tensor, residual: Tensor, gate: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The MLP's output and the residual, not yet summed: the next norm does that in the same kernel."""
        x = self._o_proj((attended if gate is None else attended * gate.sigmoid()).flatten(2))
        x, residual = self._operators.add_rms_norm(x, residual, self.weights.post_attention_layernorm, self._eps)
        return self._mlp(x), residual

    def _norm(self, weight: Tensor | None) -> Layer:
        return (lambda x: x) if weight is None else partial(self._operators.rms_norm, weight=weight, eps=self._eps)


def _dense_mlp(weights: LayerWeights, operators: Operators, ranks: RankGroup) -> Layer:
    if weights.gate_up_proj is None or weights.down_proj is None:
        raise ValueError("A layer needs either experts, or gate_up_proj and down_proj.")
    gate_up, down = column_parallel(weights.gate_up_proj, operators), row_parallel(weights.down_proj, operators, ranks)
    return lambda x: down(operators.swiglu(gate_up(x)))
