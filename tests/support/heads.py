"""Random EAGLE-3 heads, as a checkpoint's config and tensors."""

from typing import NamedTuple

import torch

from graph_proposer.draft.eagle3 import Eagle3Weights
from graph_proposer.draft.operators import Dense
from graph_proposer.draft.sharding import VocabShard
from graph_proposer.draft.weights import BlockWeights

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


def random_head(seed=0, **overrides):
    """Scaled so that attention, the MLP and each norm all sway the drafts."""
    config = TINY | overrides
    generator = torch.Generator().manual_seed(seed)
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    query, key = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    tensors = {}

    def linear(name, rows, columns, gain=1.0, bias=False):
        tensors[f"{name}.weight"] = torch.randn(rows, columns, generator=generator) * gain / columns**0.5
        if bias:
            tensors[f"{name}.bias"] = torch.randn(rows, generator=generator) / 2

    def norm(name, width=hidden):
        tensors[f"{name}.weight"] = torch.rand(width, generator=generator) + 0.5

    linear("embed_tokens", vocab, hidden)
    linear("lm_head", config["draft_vocab_size"], hidden)
    for name, rows in (("q", query), ("k", key), ("v", key)):
        linear(f"midlayer.self_attn.{name}_proj", rows, 2 * hidden, 1.3, config.get("attention_bias"))
    linear("midlayer.self_attn.o_proj", hidden, query, 3.0, config.get("attention_bias"))
    for name, shape in (("gate", (mlp, hidden)), ("up", (mlp, hidden)), ("down", (hidden, mlp))):
        linear(f"midlayer.mlp.{name}_proj", *shape, bias=config.get("mlp_bias"))
    for name in ("norm", "midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm"):
        norm(name)
    if config.get("eagle_config", {}).get("use_aux_hidden_state", True):
        linear("fc", hidden, 3 * hidden)
    if config.get("norm_before_fc"):
        norm("input_norm", 3 * hidden)
    for index in range(3 if config.get("fc_norm") else 0):
        norm(f"fc_norm.{index}")
    if config["draft_vocab_size"] < vocab:
        kept = torch.randperm(vocab, generator=generator)[: config["draft_vocab_size"]].sort().values
        tensors["d2t"] = kept - torch.arange(len(kept))
    return Checkpoint(config, tensors)


def weights_of(checkpoint):
    """Fused as vLLM's loader fuses them."""
    config, tensors = checkpoint

    def dense(*names):
        parts = ([tensors.get(f"{name}.{kind}") for name in names] for kind in ("weight", "bias"))
        return Dense(*(None if part[0] is None else torch.cat(part) for part in parts))

    dim = config["head_dim"]
    frequencies = config["rope_theta"] ** (-torch.arange(0, dim, 2) / dim)
    angles = torch.arange(config["max_position_embeddings"])[:, None] * frequencies
    block = BlockWeights(
        qkv_proj=dense(*(f"midlayer.self_attn.{name}_proj" for name in "qkv")),
        o_proj=dense("midlayer.self_attn.o_proj"),
        gate_up_proj=dense("midlayer.mlp.gate_proj", "midlayer.mlp.up_proj"),
        down_proj=dense("midlayer.mlp.down_proj"),
        **{name: tensors[f"midlayer.{name}.weight"] for name in ("input_layernorm", "post_attention_layernorm")},
    )
    return Eagle3Weights(
        embed_tokens=VocabShard(dense("embed_tokens"), 0, config["vocab_size"]),
        fc=dense("fc") if "fc.weight" in tensors else None,
        blocks=[block],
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
