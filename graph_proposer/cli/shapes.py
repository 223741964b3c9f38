"""Heads of well-known shapes, with random weights. A round's time does not depend on their values."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.families.eagle3.maths import Eagle3Weights
from graph_proposer.round.operators.portable import Dense
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import LayerWeights


class Shape(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    draft_vocab: int
    vocab: int


SHAPES = {
    "tiny": Shape(64, 4, 2, 32, 96, 128, 256),
    "small": Shape(576, 9, 3, 64, 1536, 8192, 49152),  # for SmolLM2-135M
    "large": Shape(2048, 32, 4, 128, 6144, 32000, 151936),  # Qwen3-30B-A3B's
    "large-full": Shape(2048, 32, 4, 128, 6144, 151936, 151936),  # with the whole vocabulary, as an MTP head has
    "llama-8b": Shape(4096, 32, 8, 128, 14336, 32000, 128256),
}
_LAYER_NORMS = "input_layernorm", "hidden_norm", "post_attention_layernorm"


def _random_linears(shape: Shape, stored: torch.dtype) -> dict[str, Tensor]:
    hidden, query, key = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    sizes = {
        "fc": (hidden, 3 * hidden),
        "lm_head": (shape.draft_vocab, hidden),
        "qkv_proj": (query + 2 * key, 2 * hidden),
        "o_proj": (hidden, query),
        "gate_up_proj": (2 * shape.mlp, hidden),
        "down_proj": (hidden, shape.mlp),
    }
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.empty(size).uniform_(-0.03, 0.03, generator=generator).to(stored) for name, size in sizes.items()
    }


def random_weights(shape: Shape, stored: torch.dtype, like: Tensor, positions: int) -> Eagle3Weights:
    linears = {name: Dense(weight.to(like)) for name, weight in _random_linears(shape, stored).items()}
    before, after, hidden_norm, norm = like.new_ones(4, shape.hidden)
    layer = LayerWeights(
        input_layernorm=before,
        qkv_proj=linears["qkv_proj"],
        o_proj=linears["o_proj"],
        post_attention_layernorm=after,
        gate_up_proj=linears["gate_up_proj"],
        down_proj=linears["down_proj"],
    )
    return Eagle3Weights(
        # Only a few rows of the embedding are ever read, so the output layer can stand in for it.
        embed_tokens=VocabShard(linears["lm_head"], 0, shape.draft_vocab),
        lm_head=VocabShard(linears["lm_head"], 0, shape.draft_vocab),
        fc=linears["fc"],
        layers=[layer],
        d2t=like.new_zeros(shape.draft_vocab, dtype=torch.int64),
        cos_sin=like.new_empty(positions, shape.head_dim).uniform_(-1, 1),
        hidden_norm=hidden_norm,
        norm=norm,
        eps=1e-6,
        num_heads=shape.heads,
        states_width=3 * shape.hidden,
    )


def save_models(shape: Shape, stored: torch.dtype, folder: Path, positions: int) -> tuple[str, str]:
    """A head's checkpoint, and the config of the cheapest target that can feed it, for vLLM's dummy loader."""
    from safetensors.torch import save_file  # comes with vLLM

    common = {
        "hidden_size": shape.hidden, "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim,
        "vocab_size": shape.vocab, "max_position_embeddings": positions, "rms_norm_eps": 1e-6,
    }  # fmt: skip
    target = {
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 8,
        "num_attention_heads": shape.kv_heads, "intermediate_size": 64, "tie_word_embeddings": True,
    }  # fmt: skip
    head = {
        "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1,
        "num_attention_heads": shape.heads, "intermediate_size": shape.mlp, "draft_vocab_size": shape.draft_vocab,
    }  # fmt: skip
    for name, config in (("target", target), ("head", head)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(common | config))

    linears = _random_linears(shape, stored)
    q, k, v = linears["qkv_proj"].split([shape.head_dim * n for n in (shape.heads, shape.kv_heads, shape.kv_heads)])
    attention = {"q": q, "k": k, "v": v, "o": linears["o_proj"]}
    mlp = dict(zip(("gate", "up", "down"), (*linears["gate_up_proj"].chunk(2), linears["down_proj"]), strict=True))
    weights = {"fc": linears["fc"], "lm_head": linears["lm_head"]}
    weights |= {f"midlayer.self_attn.{name}_proj": weight for name, weight in attention.items()}
    weights |= {f"midlayer.mlp.{name}_proj": weight for name, weight in mlp.items()}
    weights |= {name: torch.ones(shape.hidden) for name in ("norm", *(f"midlayer.{norm}" for norm in _LAYER_NORMS))}
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    if shape.draft_vocab < shape.vocab:
        tensors["d2t"] = torch.arange(shape.draft_vocab)
    save_file(tensors, folder / "head" / "model.safetensors")
    return str(folder / "target"), str(folder / "head")
