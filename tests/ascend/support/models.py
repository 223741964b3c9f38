"""A tiny Qwen3 and a head for it. Both choose among four tokens, so any number of drafts may be accepted."""

import json

import torch
from safetensors.torch import save_file

from tests.ascend.support.engine import MAX_MODEL_LEN
from tests.support.heads import TINY, Checkpoint, random_head

# vllm-ascend's own attention needs heads of size 128.
SHAPE = {"head_dim": 128, "max_position_embeddings": MAX_MODEL_LEN}
LAYERS = 4


def _of_four_tokens(lm_head):
    """A row and its negative cannot both score under zero, so no other token wins."""
    return torch.cat([lm_head[:2], -lm_head[:2], torch.zeros_like(lm_head[4:])])


def target():
    tensors = {}
    for index in range(LAYERS):
        layer = random_head(seed=1 + index, **SHAPE).tensors
        for name, tensor in layer.items():
            if name.startswith("midlayer.") and "hidden_norm" not in name:
                is_qkv = name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")
                tensors[name.replace("midlayer", f"model.layers.{index}")] = tensor.chunk(2, 1)[0] if is_qkv else tensor
        tensors |= {f"model.layers.{index}.self_attn.{name}_norm.weight": torch.ones(128) for name in "qk"}
    tensors["model.embed_tokens.weight"] = layer["embed_tokens.weight"] * 8
    tensors["model.norm.weight"] = layer["norm.weight"]
    tensors["lm_head.weight"] = _of_four_tokens(layer["embed_tokens.weight"])
    kind = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": LAYERS}
    return Checkpoint(TINY | SHAPE | kind, tensors)


def head():
    config, tensors = random_head(**SHAPE, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    tensors["d2t"][:4] = 0
    return Checkpoint(config, tensors | {"lm_head.weight": _of_four_tokens(tensors["lm_head.weight"])})


def save(checkpoint, folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    save_file({name: tensor.contiguous() for name, tensor in checkpoint.tensors.items()}, folder / "model.safetensors")
    return str(folder)
