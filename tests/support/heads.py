"""Random EAGLE-3 heads, as a checkpoint's config and tensors."""

from functools import partial
from typing import NamedTuple

import torch

from graph_proposer.families.eagle3.maths import Eagle3Weights
from graph_proposer.round.operators.portable import Dense
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import LayerWeights

TINY = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 256,
    "draft_vocab_size": 150,
    "max_position_embeddings": 96,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
EVERY_VARIANT = dict.fromkeys(
    ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "attention_bias", "mlp_bias"], True
)


class Checkpoint(NamedTuple):
    config: dict
    tensors: dict

    def to(self, *where):
        """Indices keep their dtype."""
        moved = {name: tensor.to(*where) for name, tensor in self.tensors.items()}
        if "d2t" in moved:
            moved["d2t"] = self.tensors["d2t"].to(moved["d2t"].device)
        return Checkpoint(self.config, moved)


class RandomTensors(dict):
    """Scaled so that attention, the MLP and each norm all sway the drafts."""

    def __init__(self, config, seed):
        self._config, self._generator = config, torch.Generator().manual_seed(seed)

    def linear(self, name, rows, columns, gain=1.0, bias=False):
        self[f"{name}.weight"] = torch.randn(rows, columns, generator=self._generator) * gain / columns**0.5
        if bias:
            self[f"{name}.bias"] = torch.randn(rows, generator=self._generator) / 2

    def norm(self, name, width=None):
        self[f"{name}.weight"] = torch.rand(width or self._config["hidden_size"], generator=self._generator) + 0.5

    def projections(self, layer, input_width):
        """A decoder layer, but for its norms."""
        config, hidden, mlp = self._config, self._config["hidden_size"], self._config["intermediate_size"]
        query, key = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
        for name, rows in (("q", query), ("k", key), ("v", key)):
            self.linear(f"{layer}.self_attn.{name}_proj", rows, input_width, 1.3, config.get("attention_bias"))
        self.linear(f"{layer}.self_attn.o_proj", hidden, query, 3.0, config.get("attention_bias"))
        for name, shape in (("gate", (mlp, hidden)), ("up", (mlp, hidden)), ("down", (hidden, mlp))):
            self.linear(f"{layer}.mlp.{name}_proj", *shape, bias=config.get("mlp_bias"))

    def d2t(self):
        size = self._config["draft_vocab_size"]
        kept = torch.randperm(self._config["vocab_size"], generator=self._generator)[:size].sort().values
        self["d2t"] = kept - torch.arange(size)


def random_head(seed=0, **overrides):
    config = TINY | overrides
    hidden, vocab, tensors = config["hidden_size"], config["vocab_size"], RandomTensors(config, seed)
    tensors.linear("embed_tokens", vocab, hidden)
    tensors.linear("lm_head", config["draft_vocab_size"], hidden)
    tensors.projections("midlayer", 2 * hidden)
    for name in ("norm", "midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm"):
        tensors.norm(name)
    if config.get("eagle_config", {}).get("use_aux_hidden_state", True):
        tensors.linear("fc", hidden, 3 * hidden)
    if config.get("norm_before_fc"):
        tensors.norm("input_norm", 3 * hidden)
    for index in range(3 if config.get("fc_norm") else 0):
        tensors.norm(f"fc_norm.{index}")
    if config["draft_vocab_size"] < vocab:
        tensors.d2t()
    return Checkpoint(config, dict(tensors))


def dense_of(tensors, *names):
    """Fused as vLLM's loader fuses them."""
    parts = ([tensors.get(f"{name}.{kind}") for name in names] for kind in ("weight", "bias"))
    return Dense(*(None if part[0] is None else torch.cat(part) for part in parts))


def layer_of(tensors, layer, sliding_window=None):
    return LayerWeights(
        qkv_proj=dense_of(tensors, *(f"{layer}.self_attn.{name}_proj" for name in "qkv")),
        o_proj=dense_of(tensors, f"{layer}.self_attn.o_proj"),
        gate_up_proj=dense_of(tensors, f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
        down_proj=dense_of(tensors, f"{layer}.mlp.down_proj"),
        **{name: tensors[f"{layer}.{name}.weight"] for name in ("input_layernorm", "post_attention_layernorm")},
        **{name: tensors.get(f"{layer}.self_attn.{name}.weight") for name in ("q_norm", "k_norm")},
        sliding_window=sliding_window,
    )


def weights_of(checkpoint):
    config, tensors = checkpoint
    dense = partial(dense_of, tensors)
    dim = config["head_dim"]
    frequencies = config["rope_theta"] ** (-torch.arange(0, dim, 2) / dim)
    angles = torch.arange(config["max_position_embeddings"])[:, None] * frequencies
    return Eagle3Weights(
        embed_tokens=VocabShard(dense("embed_tokens"), 0, config["vocab_size"]),
        fc=dense("fc") if "fc.weight" in tensors else None,
        layers=[layer_of(tensors, "midlayer")],
        lm_head=VocabShard(dense("lm_head"), 0, config["draft_vocab_size"]),
        d2t=tensors.get("d2t"),
        cos_sin=torch.cat([angles.cos(), angles.sin()], -1).to(tensors["norm.weight"]),
        norm=tensors["norm.weight"],
        hidden_norm=tensors["midlayer.hidden_norm.weight"],
        eps=config["rms_norm_eps"],
        num_heads=config["num_attention_heads"],
        states_width=config["hidden_size"] * (3 if "fc.weight" in tensors else 1),
        norm_before_fc=tensors.get("input_norm.weight"),
        fc_norm=[tensors[f"fc_norm.{index}.weight"] for index in range(3)] if config.get("fc_norm") else (),
        norm_before_residual=config.get("norm_before_residual", False),
        norm_output=config.get("norm_output", False),
    )
