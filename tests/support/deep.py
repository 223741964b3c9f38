"""A stand-alone draft of several layers, for the parity matrix: its checkpoint, its reference and its rig."""

import torch
import torch.nn.functional as F

from graph_proposer.families.draft_model.maths import DraftModel
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.operators.portable import Dense, Operators
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import HeadWeights, LayerWeights
from tests.support.heads import TINY, Checkpoint, random_head, weights_of
from tests.support.reference import Reference
from tests.support.rig import Rig
from tests.support.simulation import Simulation

HIDDEN, HEADS, KV_HEADS = 64, 4, 2


def random_model(windows, **overrides):
    """A layer for each entry, which is its sliding window or None."""
    generator = torch.Generator().manual_seed(0)
    dim = (TINY | overrides)["head_dim"]
    matrices = {"qkv": ((HEADS + 2 * KV_HEADS) * dim, HIDDEN), "o": (HIDDEN, HEADS * dim)}
    matrices |= {"gate_up": (192, HIDDEN), "down": (HIDDEN, 96)}
    tensors = dict(random_head(draft_vocab_size=TINY["vocab_size"]).tensors)
    for layer in range(len(windows)):
        for name, shape in matrices.items():
            tensors[f"{layer}.{name}.weight"] = 1.3 * torch.randn(shape, generator=generator) / shape[1] ** 0.5
        for name in ("before", "after"):
            tensors[f"{layer}.{name}.weight"] = torch.rand(HIDDEN, generator=generator) + 0.5
    # The rig's cache holds the layers side by side, as more KV heads.
    sizes = {"draft_vocab_size": TINY["vocab_size"], "num_key_value_heads": KV_HEADS * len(windows)}
    return Checkpoint(TINY | sizes | overrides | {"windows": windows}, tensors)


class DeepReference(Reference):
    def scores(self, states, tokens, drafts, first_visible=0):
        return self._linear("lm_head", self._norm("norm", self._forward([*tokens, *drafts])[0][len(tokens) - 1 :]))

    def keys_values(self, states, tokens):
        return self._forward(tokens[:-1])[1:]

    def _forward(self, tokens):
        x, keys, values = self.tensors["embed_tokens.weight"][tokens], [], []
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        for layer, window in enumerate(self.config["windows"]):
            heads = self._linear(f"{layer}.qkv", self._norm(f"{layer}.before", x)).view(
                len(x), -1, self.config["head_dim"]
            )
            query, key, value = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
            keys, values = [*keys, self._rotate(key)], [*values, value]
            by_head = (part.transpose(0, 1) for part in (self._rotate(query), keys[-1], value))
            visible = (distance >= 0) & (distance < (window or len(x)))
            attended = F.scaled_dot_product_attention(*by_head, visible, enable_gqa=True)
            x = x + self._linear(f"{layer}.o", attended.transpose(0, 1).flatten(1))
            gate, up = self._linear(f"{layer}.gate_up", self._norm(f"{layer}.after", x)).chunk(2, -1)
            x = x + self._linear(f"{layer}.down", F.silu(gate) * up)
        return x, torch.cat(keys, 1), torch.cat(values, 1)


def deep_rig(
    checkpoint, k, *capture, reader=GatherReader, operators=None, dtype=torch.float32, device="cpu", **settings
):
    config, tensors = moved = checkpoint.to(device, dtype)
    layers = [
        {f"{name}_proj": Dense(tensors[f"{layer}.{name}.weight"]) for name in ("qkv", "o", "gate_up", "down")}
        | {"input_layernorm": tensors[f"{layer}.before.weight"], "sliding_window": window}
        | {"post_attention_layernorm": tensors[f"{layer}.after.weight"]}
        for layer, window in enumerate(config["windows"])
    ]
    vocabulary = {
        name: VocabShard(Dense(tensors[f"{name}.weight"]), 0, config["vocab_size"])
        for name in ("embed_tokens", "lm_head")
    }
    weights = HeadWeights(
        **vocabulary,
        layers=[LayerWeights(**layer) for layer in layers],
        norm=tensors["norm.weight"],
        cos_sin=weights_of(moved).cos_sin,
        eps=config["rms_norm_eps"],
        num_heads=HEADS,
        states_width=0,
    )

    def readers(keys, values):
        return [reader(*layer) for layer in zip(keys.split(KV_HEADS, 2), values.split(KV_HEADS, 2), strict=True)]

    head = DraftModel(weights, operators or Operators())
    return Rig(checkpoint, k, *capture, reader=readers, head=head, dtype=dtype, device=device, **settings)


class DeepSimulation(Simulation):
    """Also plays the cache's owner, who ingests prompts."""

    def __init__(self, *rigs, **settings):
        super().__init__(*rigs, **settings)
        self.reference = DeepReference(self.rig.checkpoint)

    def propose(self, rig, batch, rows, wants_drafts):
        def prefill():
            for request, query_len, rejected in rows:
                start = request.length + rejected - query_len
                slots = torch.tensor(self._slots(request, start, request.length))
                for cache, part in zip(
                    (rig.keys, rig.values), self.reference.keys_values(*self._text(request)), strict=True
                ):
                    cache[slots // self.block_size, slots % self.block_size] = part[start:].to(cache)

        return rig.propose(batch._replace(states=[]), None if wants_drafts else 0, prefill)
