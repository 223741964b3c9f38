"""The heads of the documented set-ups, at full size. Their weights are never written, so they take no memory."""

from functools import partial
from typing import NamedTuple

import torch

from graph_proposer.families.draft_model.maths import DraftModel
from graph_proposer.families.eagle.maths import Eagle, EagleWeights
from graph_proposer.families.eagle3.maths import Eagle3, Eagle3Weights
from graph_proposer.families.mtp.maths import Mtp, MtpWeights
from graph_proposer.round.attention.ascend import BsndReader
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.operators.ascend import AscendOperators
from graph_proposer.round.operators.portable import Dense
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.stepwise import StepwiseRound
from graph_proposer.round.weights import HeadWeights, LayerWeights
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


def _dense(rows, columns, device):
    return Dense(torch.empty(rows, columns, dtype=torch.bfloat16, device=device))


def full_size_dispatcher(setup, k, max_num_reqs=8, operators=None, reader=BsndReader, ranks=1, device=DEVICE):
    """And its cache, which has more elements than any activation and a shape like no weight's. It is the last rank."""
    hidden, heads, kv_heads, dim, mlp, vocab, max_model_len, _ = setup
    heads, kv_heads, mlp, where = heads // ranks, kv_heads // ranks, mlp // ranks, WHERE | {"device": device}
    dense = partial(_dense, device=device)

    def shard(size):
        return VocabShard(dense(size // ranks, hidden), size - size // ranks, size // ranks, size)

    layer = LayerWeights(
        qkv_proj=dense((heads + 2 * kv_heads) * dim, 2 * hidden),
        o_proj=dense(hidden, heads * dim),
        gate_up_proj=dense(2 * mlp, hidden),
        down_proj=dense(hidden, mlp),
        **{name: torch.ones(hidden, **where) for name in ("input_layernorm", "post_attention_layernorm")},
    )
    weights = Eagle3Weights(
        embed_tokens=shard(vocab),
        fc=dense(hidden, 3 * hidden),
        layers=[layer],
        lm_head=shard(DRAFT_VOCAB),
        d2t=torch.zeros(DRAFT_VOCAB, dtype=torch.int64, device=device),
        cos_sin=torch.empty(max_model_len, dim, **where),
        **{name: torch.ones(hidden, **where) for name in ("hidden_norm", "norm")},
        eps=1e-6,
        num_heads=heads,
        states_width=3 * hidden,
    )
    cache = interleaved(333, BLOCK_SIZE, kv_heads, dim, **where)
    head = Eagle3(weights, operators or AscendOperators(), RankGroup(ranks - 1, ranks))
    sizes = {"k": k, "max_num_reqs": max_num_reqs, "max_blocks": max_model_len // BLOCK_SIZE}
    return Dispatcher(StepwiseRound(head, [reader(*cache)], **sizes)), cache


def family_dispatcher(family, k, operators=None, reader=BsndReader, device=DEVICE):
    """Two layers unless it is MTP. Between them, the families have every variant of a layer."""
    operators, dense, where = operators or AscendOperators(), partial(_dense, device=device), WHERE | {"device": device}
    hidden, heads, kv_heads, dim = 1024, 16, 2, 256 if family == "MTP" else 128
    ones, vocab = torch.ones(hidden, **where), VocabShard(dense(DRAFT_VOCAB, hidden), 0, DRAFT_VOCAB)

    def layer(width=hidden, queries=heads, **more):
        layers = {"qkv_proj": dense((queries + 2 * kv_heads) * dim, width), "o_proj": dense(hidden, heads * dim)}
        layers |= {"gate_up_proj": dense(6 * hidden, hidden), "down_proj": dense(hidden, 3 * hidden)}
        return LayerWeights(**layers | {"input_layernorm": ones, "post_attention_layernorm": ones} | more)

    qk_norms = dict.fromkeys(["q_norm", "k_norm"], torch.ones(dim, **where))
    common = {"embed_tokens": vocab, "lm_head": vocab, "norm": ones, "eps": 1e-6, "num_heads": heads, "head_dim": dim}
    common |= {"cos_sin": torch.empty(4096, 64 if family == "MTP" else dim, **where), "states_width": hidden}
    if family == "EAGLE-3":
        common |= {"layers": [layer(2 * hidden), layer(sliding_window=512)]}
        head = Eagle3(Eagle3Weights(**common, fc=None, hidden_norm=ones), operators)
    elif family == "EAGLE":
        common |= {"layers": [layer(input_layernorm=None), layer()], "interleaved_rotary": True}
        head = Eagle(EagleWeights(**common | {"norm": None}, fc=dense(hidden, 2 * hidden)), operators)
    elif family == "MTP":
        common |= {"layers": [layer(queries=2 * heads, **qk_norms)], "gated_attention": True, "blank_first_token": True}
        weights = MtpWeights(**common, fc=dense(hidden, 2 * hidden), embedding_norm=ones, hidden_norm=ones)
        head = Mtp(weights, operators)
    else:
        common |= {"layers": [layer(**qk_norms), layer(**qk_norms)], "states_width": 0}
        head = DraftModel(HeadWeights(**common), operators)
    caches = [interleaved(333, BLOCK_SIZE, kv_heads, dim, **where) for _ in head.layers]
    readers = [reader(*cache) for cache in caches]
    return Dispatcher(StepwiseRound(head, readers, k=k, max_num_reqs=8, max_blocks=32)), caches
