"""EAGLE-3: one decoder layer over the target's hidden states, with a vocabulary of its own.

h = fc([low, middle, high])                      the target's states at position p
x = h + attention([norm(embed(t)), norm(h)])     t is the token at p + 1
x = x + mlp(norm(x))
i = argmax(lm_head(norm(x)))                     the draft for p + 2 is i + d2t[i], and x is the next step's h
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graph_proposer.draft.operators import Dense, Layer, Operators
from graph_proposer.draft.projection import Projection
from graph_proposer.draft.sharding import Ranks, VocabShard, column_parallel, embedding, greedy_pick, row_parallel


@dataclass(frozen=True, kw_only=True)
class Eagle3Weights:
    """One rank's tensors, borrowed from whoever loaded them. A layer that is not plain tensors is a callable."""

    embed_tokens: VocabShard
    fc: Dense | Layer | None  # None if the head takes the target's last state as it is
    qkv_proj: Dense | Layer
    o_proj: Dense | Layer
    gate_up_proj: Dense | Layer
    down_proj: Dense | Layer
    lm_head: VocabShard
    d2t: Tensor | None  # [draft_vocab] offsets, not ids; None for a full vocabulary
    cos_sin: Tensor  # [positions, head_dim]
    input_layernorm: Tensor
    hidden_norm: Tensor
    post_attention_layernorm: Tensor
    norm: Tensor
    eps: float
    num_heads: int
    states_width: int  # of the target's states, joined

    # Variants, under the names of their config keys.
    norm_before_fc: Tensor | None = None
    fc_norm: Sequence[Tensor] = ()
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether every layer is plain tensors. A compiler cannot be trusted to see all that a callable does."""
        linears = self.fc, self.qkv_proj, self.o_proj, self.gate_up_proj, self.down_proj
        return not any(map(callable, (*linears, self.embed_tokens.layer, self.lm_head.layer)))


class Eagle3:
    """The head's maths in the pieces that a round needs. Activations are [num_reqs, length, width]."""

    def __init__(self, weights: Eagle3Weights, operators: Operators, ranks: Ranks = Ranks()) -> None:  # noqa: B008
        self.weights = weights
        self.qkv = Projection(weights.qkv_proj, weights.num_heads, weights.cos_sin, operators)
        self._operators = operators
        self._embed = embedding(weights.embed_tokens, ranks)
        self._fc = None if weights.fc is None else column_parallel(weights.fc, operators)
        self._o_proj = row_parallel(weights.o_proj, operators, ranks)
        self._gate_up = column_parallel(weights.gate_up_proj, operators)
        self._down = row_parallel(weights.down_proj, operators, ranks)
        self._pick = greedy_pick(weights.lm_head, operators, ranks)

    def combine(self, states: Tensor) -> Tensor:
        """The target's states, as the first step's hidden state."""
        weights = self.weights
        if weights.norm_before_fc is not None:
            states = self._norm(states, weights.norm_before_fc)
        if weights.fc_norm:
            parts = zip(states.chunk(len(weights.fc_norm), -1), weights.fc_norm, strict=True)
            states = torch.cat([self._norm(part, weight) for part, weight in parts], -1)
        return states if self._fc is None else self._fc(states)

    def before_attention(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The input of `qkv`, and the residual."""
        normed = self._norm(hidden, self.weights.hidden_norm)
        embedded = self._norm(self._embed(tokens), self.weights.input_layernorm)
        return torch.cat([embedded, normed], -1), normed if self.weights.norm_before_residual else hidden

    def after_attention(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The input of `pick`, and the next step's hidden state."""
        weights, operators = self.weights, self._operators
        x = self._o_proj(attended.flatten(2))
        x, residual = operators.add_rms_norm(x, residual, weights.post_attention_layernorm, weights.eps)
        x = self._down(operators.swiglu(self._gate_up(x)))
        x, residual = operators.add_rms_norm(x, residual, weights.norm, weights.eps)
        return x, x if weights.norm_output else residual

    def pick(self, x: Tensor) -> Tensor:
        """The best token, in the target's vocabulary. Mapping one id is cheaper than scattering all the logits."""
        draft_id, d2t = self._pick(x), self.weights.d2t
        if d2t is None:
            return draft_id
        # While a graph warms up, vLLM's CUDA all-reduce returns uninitialized memory, so an id can be anything.
        return draft_id + d2t[draft_id.clamp(0, len(d2t) - 1)]

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._operators.rms_norm(x, weight, self.weights.eps)
