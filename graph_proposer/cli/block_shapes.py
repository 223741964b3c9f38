"""DFlash drafts of well-known shapes, with random weights, and the cheapest targets that can feed them."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graph_proposer.cli.shapes import Shape

LAYERS = 5  # of the draft, and of the target's that it reads
BLOCK_SHAPES = {
    "dflash-tiny": Shape(64, 4, 2, 32, 96, 256, 256),
    "dflash-4b": Shape(2560, 32, 8, 128, 9728, 151936, 151936),  # z-lab/Qwen3-4B-DFlash-b16
}


@contextmanager
def with_block_models(args: argparse.Namespace) -> Iterator[argparse.Namespace]:
    """The arguments, with a shape from this file turned into --model and --head."""
    if (shape := BLOCK_SHAPES.get(args.shape)) is None:
        yield args
        return
    hidden, positions, stored = shape.hidden, args.max_model_len[0], getattr(torch, args.stored)
    with tempfile.TemporaryDirectory() as folder:
        target, head = Path(folder, "target"), Path(folder, "head")
        cheapest = shape._replace(heads=shape.kv_heads, mlp=64)
        sizes = {f"model.{name}": size for name, size in _layers(cheapest).items()}
        config = _config(cheapest, positions) | {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
        _save(target, config, sizes | {"model.embed_tokens": (shape.vocab, hidden)}, stored)

        config = _config(shape, positions) | {"architectures": ["DFlashDraftModel"]}
        config["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": list(range(LAYERS))}
        _save(head, config, _layers(shape) | {"fc": (hidden, LAYERS * hidden), "hidden_norm": (hidden,)}, stored)
        yield argparse.Namespace(**vars(args) | {"model": str(target), "head": str(head), "method": "dflash"})


def _config(shape: Shape, positions: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3", "num_hidden_layers": LAYERS, "hidden_size": shape.hidden, "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim,
        "vocab_size": shape.vocab, "max_position_embeddings": positions,
    }  # fmt: skip


def _layers(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, query, key = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    sizes = {
        "self_attn.q_proj": (query, hidden), "self_attn.k_proj": (key, hidden), "self_attn.v_proj": (key, hidden),
        "self_attn.q_norm": (shape.head_dim,), "self_attn.k_norm": (shape.head_dim,),
        "self_attn.o_proj": (hidden, query),
        "mlp.gate_proj": (shape.mlp, hidden), "mlp.up_proj": (shape.mlp, hidden), "mlp.down_proj": (hidden, shape.mlp),
        "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    layers = {f"layers.{index}.{name}": size for index in range(LAYERS) for name, size in sizes.items()}
    return layers | {"norm": (hidden,)}


def _save(folder: Path, config: dict[str, Any], sizes: dict[str, tuple[int, ...]], stored: torch.dtype) -> None:
    from safetensors.torch import save_file  # comes with vLLM

    generator = torch.Generator().manual_seed(0)

    def weight(size: tuple[int, ...]) -> Tensor:
        tensor = torch.ones(size, dtype=stored)
        return tensor if len(size) == 1 else tensor.uniform_(-0.03, 0.03, generator=generator)

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"{name}.weight": weight(size) for name, size in sizes.items()}, folder / "model.safetensors")
