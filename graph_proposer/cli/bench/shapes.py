"""Drafts of well-known shapes, with random weights. A round's time does not depend on their values."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

DFLASH_LAYERS = 5  # of the draft, and of the target's that it reads
Sizes = dict[str, tuple[int, ...]]  # of each module's weight


class Shape(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    draft_vocab: int
    vocab: int
    method: str = "eagle3"


SHAPES = {
    "tiny": Shape(64, 4, 2, 32, 96, 128, 256),
    "small": Shape(576, 9, 3, 64, 1536, 8192, 49152),  # for SmolLM2-135M
    "large": Shape(2048, 32, 4, 128, 6144, 32000, 151936),  # Qwen3-30B-A3B's
    "large-full": Shape(2048, 32, 4, 128, 6144, 151936, 151936),  # with the whole vocabulary, as an MTP head has
    "llama-8b": Shape(4096, 32, 8, 128, 14336, 32000, 128256),
    "dflash-tiny": Shape(64, 4, 2, 32, 96, 256, 256, "dflash"),
    "dflash-small": Shape(576, 9, 3, 64, 1536, 49152, 49152, "dflash"),
    "dflash-4b": Shape(2560, 32, 8, 128, 9728, 151936, 151936, "dflash"),  # z-lab/Qwen3-4B-DFlash-b16
}


def random_eagle3(shape: Shape, stored: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensors of an EAGLE-3 head, by their names in a checkpoint."""
    hidden = shape.hidden
    layer = _layer_sizes(shape, input_width=2 * hidden) | {"hidden_norm": (hidden,)}
    sizes = {f"midlayer.{name}": size for name, size in layer.items()}
    sizes |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (shape.draft_vocab, hidden)}
    d2t = {"d2t": torch.arange(shape.draft_vocab)} if shape.draft_vocab < shape.vocab else {}
    return _random(sizes, stored) | d2t


def save_models(shape: Shape, stored: torch.dtype, positions: int, target: Path, head: Path) -> None:
    """Saves the draft, and the cheapest target that can feed it."""
    cheapest = shape._replace(heads=shape.kv_heads, mlp=64)
    qwen3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": True}
    if shape.method == "eagle3":
        _save(target, _config(cheapest, positions, layers=8) | qwen3, tensors=None)  # its values do not matter
        eagle3 = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
        config = _config(shape, positions, layers=1) | eagle3 | {"draft_vocab_size": shape.draft_vocab}
        _save(head, config, random_eagle3(shape, stored))
        return

    # DFlash borrows the target's output layer, so this target needs weights of the stored type too.
    sizes = {f"model.{name}": size for name, size in _qwen3_sizes(cheapest).items()}
    sizes["model.embed_tokens"] = (shape.vocab, shape.hidden)
    _save(target, _config(cheapest, positions, DFLASH_LAYERS) | qwen3, _random(sizes, stored))
    config = _config(shape, positions, DFLASH_LAYERS) | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
    config["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": list(range(DFLASH_LAYERS))}
    sizes = _qwen3_sizes(shape) | {"fc": (shape.hidden, DFLASH_LAYERS * shape.hidden), "hidden_norm": (shape.hidden,)}
    _save(head, config, _random(sizes, stored))


def _save(folder: Path, config: Mapping[str, object], tensors: dict[str, Tensor] | None) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(tensors, folder / "model.safetensors")


def _config(shape: Shape, positions: int, layers: int) -> dict[str, object]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp,
        "vocab_size": shape.vocab,
        "max_position_embeddings": positions,
    }


def _random(sizes: Sizes, stored: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    tensors = {f"{name}.weight": torch.ones(size, dtype=stored) for name, size in sizes.items()}
    for tensor in tensors.values():
        if tensor.dim() == 2:
            tensor.uniform_(-0.03, 0.03, generator=generator)
    return tensors


def _qwen3_sizes(shape: Shape) -> Sizes:
    layer = _layer_sizes(shape, input_width=shape.hidden)
    layer |= {"self_attn.q_norm": (shape.head_dim,), "self_attn.k_norm": (shape.head_dim,)}
    layers = {f"layers.{index}.{name}": size for index in range(DFLASH_LAYERS) for name, size in layer.items()}
    return layers | {"norm": (shape.hidden,)}


def _layer_sizes(shape: Shape, input_width: int) -> Sizes:
    return {
        "input_layernorm": (shape.hidden,),
        "self_attn.q_proj": (shape.heads * shape.head_dim, input_width),
        "self_attn.k_proj": (shape.kv_heads * shape.head_dim, input_width),
        "self_attn.v_proj": (shape.kv_heads * shape.head_dim, input_width),
        "self_attn.o_proj": (shape.hidden, shape.heads * shape.head_dim),
        "post_attention_layernorm": (shape.hidden,),
        "mlp.gate_proj": (shape.mlp, shape.hidden),
        "mlp.up_proj": (shape.mlp, shape.hidden),
        "mlp.down_proj": (shape.hidden, shape.mlp),
    }
