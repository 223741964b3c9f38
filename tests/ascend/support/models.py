"""A tiny Qwen3 and a head for it. Both choose among four tokens, so any number of drafts may be accepted."""

import json
import re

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


def target_like(architecture):
    """The target as one of the documented set-ups has it, in bfloat16 and with room for their contexts."""
    config, tensors = target()
    config = config | {"architectures": [architecture], "max_position_embeddings": 40_960, "dtype": "bfloat16"}
    if architecture == "LlamaForCausalLM":
        config["model_type"] = "llama"
        tensors = {name: tensor for name, tensor in tensors.items() if not re.search("[qk]_norm", name)}
    elif architecture == "Qwen3MoeForCausalLM":
        config |= {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
        config["moe_intermediate_size"] = TINY["intermediate_size"]
        dense = {name: tensors.pop(name) for name in list(tensors) if ".mlp." in name}
        for name, tensor in dense.items():
            tensors |= {name.replace(".mlp.", f".mlp.experts.{index}."): tensor.roll(index, 0) for index in range(4)}
            if "gate_proj" in name:
                tensors[name.replace("gate_proj", "gate")] = tensor[:4]
    return Checkpoint(config, tensors)


def head():
    config, tensors = random_head(**SHAPE, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    tensors["d2t"][:4] = 0
    return Checkpoint(config, tensors | {"lm_head.weight": _of_four_tokens(tensors["lm_head.weight"])})


def save(checkpoint, folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    save_file({name: tensor.contiguous() for name, tensor in checkpoint.tensors.items()}, folder / "model.safetensors")
    return str(folder)
