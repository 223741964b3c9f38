"""A decoder layer, cut open at its attention. Activations are [num_reqs, length, width]."""

from torch import Tensor

from graph_proposer.round.observer import UNOBSERVED, Observer
from graph_proposer.round.operators.portable import Layer, Operators
from graph_proposer.round.projection import Projected, Projection
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.rotary import Angles
from graph_proposer.round.sharding import column_parallel, row_parallel
from graph_proposer.round.weights import HeadWeights


class DecoderLayer:
    """A round calls `before_attention`, `project`, an attention of its own, and `after_attention`."""

    def __init__(self, index: int, head: HeadWeights, operators: Operators, ranks: RankGroup) -> None:
        self.index = index
        self.weights = weights = head.layers[index]
        self.qkv = Projection(weights, head, operators)
        self._operators = operators
        self._eps = head.eps
        self._o_proj = row_parallel(weights.o_proj, operators, ranks)
        if weights.experts is None:
            if weights.gate_up_proj is None or weights.down_proj is None:
                raise ValueError("A layer needs either experts, or gate_up_proj and down_proj.")
            self._gate_up_proj = column_parallel(weights.gate_up_proj, operators)
            self._down_proj = row_parallel(weights.down_proj, operators, ranks)

    def before_attention(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the input of `project`, and the residual. The first layer has no residual to add yet."""
        norm = self.weights.input_layernorm
        if norm is None:
            total = x if residual is None else x + residual
            return total, total
        if residual is None:
            return self._operators.rms_norm(x, norm, self._eps), x
        return self._operators.add_rms_norm(x, residual, norm, self._eps)

    def project(self, x: Tensor, at: Angles, query_rows: Layer, query_at: Angles, observer: Observer) -> Projected:
        """Returns the keys and values of every row, and the queries of the rows that `query_rows` selects."""
        projected = self.qkv.project(x, at, query_rows, query_at)
        observer.note(("queries", self.index), projected.query)
        observer.note(("keys", self.index), projected.keys)
        observer.note(("values", self.index), projected.values)
        return observer.rounded(projected)

    def after_attention(
        self, attended: Tensor, residual: Tensor, gate: Tensor | None = None, observer: Observer = UNOBSERVED
    ) -> tuple[Tensor, Tensor]:
        """Returns the MLP's output and the residual. The next norm sums the two, in the same kernel."""
        observer.note(("attention", self.index), attended)
        x = observer.rounded(attended)
        if gate is not None:
            x = self._operators.gated(x, gate)
        x = self._o_proj(x.flatten(2))
        norm = self.weights.post_attention_layernorm
        x, residual = observer.rounded(self._operators.add_rms_norm(x, residual, norm, self._eps))
        observer.note(("the MLP's input", self.index), x)
        return observer.rounded((self._mlp(x, observer), residual))

    def _mlp(self, x: Tensor, observer: Observer) -> Tensor:
        if self.weights.experts is not None:
            return self.weights.experts(x)
        gate_up = observer.rounded(self._gate_up_proj(x))
        return self._down_proj(observer.rounded(self._operators.swiglu(gate_up)))
