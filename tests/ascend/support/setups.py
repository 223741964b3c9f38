"""The heads of the documented set-ups, at full size. Their weights are never written, so they take no memory."""

from typing import NamedTuple

import torch

from graph_proposer.attention.ascend import AscendReader
from graph_proposer.draft.ascend import AscendOperators
from graph_proposer.draft.eagle3 import Eagle3, Eagle3Weights
from graph_proposer.draft.operators import Dense
from graph_proposer.draft.sharding import VocabShard
from graph_proposer.proposer import GraphProposer
from tests.ascend.support.no_device import DEVICE
from tests.ascend.support.rigs import BLOCK_SIZE, interleaved

DRAFT_VOCAB = 32_000
WHERE = {"dtype": torch.bfloat16, "device": DEVICE}


class Setup(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    dim: int
    mlp: int
    vocab: int
    max_model_len: int
    k: int


SETUPS = {
    # The published head is reported with heads of size 80, unlike its target and its training config.
    "Qwen3-32B": Setup(5120, 64, 8, 80, 25_600, 151_936, 4096, k=4),
    "Qwen3-30B-A3B": Setup(2048, 32, 4, 128, 6144, 151_936, 40_960, k=3),
    "Llama-3.1-8B": Setup(4096, 32, 8, 128, 14_336, 128_256, 32_768, k=5),
}


def full_size_proposer(setup, k, max_num_reqs=8):
    """And its cache, which has more elements than any activation and a shape like no weight's."""
    hidden, heads, kv_heads, dim, mlp, vocab, max_model_len, _ = setup

    def dense(rows, columns):
        return Dense(torch.empty(rows, columns, **WHERE))

    norms = "input_layernorm", "hidden_norm", "post_attention_layernorm", "norm"
    weights = Eagle3Weights(
        embed_tokens=VocabShard(dense(vocab, hidden), 0, vocab),
        fc=dense(hidden, 3 * hidden),
        qkv_proj=dense((heads + 2 * kv_heads) * dim, 2 * hidden),
        o_proj=dense(hidden, heads * dim),
        gate_up_proj=dense(2 * mlp, hidden),
        down_proj=dense(hidden, mlp),
        lm_head=VocabShard(dense(DRAFT_VOCAB, hidden), 0, DRAFT_VOCAB),
        d2t=torch.zeros(DRAFT_VOCAB, dtype=torch.int64, device=DEVICE),
        cos_sin=torch.empty(max_model_len, dim, **WHERE),
        **{name: torch.ones(hidden, **WHERE) for name in norms},
        eps=1e-6,
        num_heads=heads,
        states_width=3 * hidden,
    )
    cache = interleaved(333, BLOCK_SIZE, kv_heads, dim, **WHERE)
    head, max_blocks = Eagle3(weights, AscendOperators()), max_model_len // BLOCK_SIZE
    return GraphProposer(head, AscendReader(*cache), k=k, max_num_reqs=max_num_reqs, max_blocks=max_blocks), cache
