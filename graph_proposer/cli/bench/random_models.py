"""A draft of each family and a target for it, with random weights. A round's time does not depend on their values."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from graph_proposer.cli.bench.shapes import Shape

DEEP_LAYERS = 5  # of a block draft or a stand-alone draft, and of the target's that a block draft reads
MARKOV_RANK = 256
Sizes = dict[str, tuple[int, ...]]  # of each tensor, by its name in a checkpoint


class Model(NamedTuple):
    config: dict[str, object]
    sizes: Sizes  # if there are none, vLLM makes up the weights


def save_models(shape: Shape, stored: torch.dtype, positions: int, folder: Path) -> tuple[Path, Path]:
    """Saves the draft, and the cheapest target that can feed it. Returns the target's folder and the draft's."""

    def save(model: Model, name: str) -> Path:
        path = folder / name
        path.mkdir()
        (path / "config.json").write_text(json.dumps(model.config | {"max_position_embeddings": positions}))
        if model.sizes:
            save_file(_random(model.sizes, stored), path / "model.safetensors")
        return path

    target, draft = _PAIRS[shape.method](shape)
    target_folder = save(target, "target")
    return target_folder, target_folder if draft is target else save(draft, "head")


def random_eagle3(shape: Shape, stored: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensors of an EAGLE-3 head, by their names in a checkpoint."""
    _, head = _eagle3(shape)
    return _random(head.sizes, stored)


def _eagle3(shape: Shape) -> tuple[Model, Model]:
    hidden = shape.hidden
    sizes = _within("midlayer", _layer(shape, input_width=2 * hidden) | {"hidden_norm.weight": (hidden,)})
    sizes |= {
        "fc.weight": (hidden, 3 * hidden),
        "norm.weight": (hidden,),
        "lm_head.weight": (shape.draft_vocab, hidden),
    }
    if shape.draft_vocab < shape.vocab:
        sizes["d2t"] = (shape.draft_vocab,)
    config = _config(shape, "LlamaForCausalLMEagle3", "llama", layers=1) | {"draft_vocab_size": shape.draft_vocab}
    # The head has its own output layer, so the target's values do not matter.
    return _cheapest_target(shape, layers=8)._replace(sizes={}), Model(config, sizes)


def _eagle(shape: Shape) -> tuple[Model, Model]:
    sizes = _within("layers.0", _layer(shape)) | {"fc.weight": (shape.hidden, 2 * shape.hidden)}
    del sizes["layers.0.input_layernorm.weight"]
    return _cheapest_target(shape, layers=1), Model(_config(shape, "LlamaForCausalLM", "llama", layers=1), sizes)


def _mtp(shape: Shape) -> tuple[Model, Model]:
    """MiMo's head, which is inside its target's checkpoint."""
    hidden = shape.hidden
    layer = _layer(shape)
    layer |= {f"self_attn.{name}_proj.bias": layer[f"self_attn.{name}_proj.weight"][:1] for name in "qkv"}
    head = layer | {f"{name}_layernorm.weight": (hidden,) for name in ("token", "hidden", "final")}
    head["input_proj.weight"] = (hidden, 2 * hidden)
    sizes = _within("model.layers.0", layer) | _within("model.mtp_layers.0", head) | {"model.norm.weight": (hidden,)}
    sizes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (shape.vocab, hidden))
    target = Model(_config(shape, "MiMoForCausalLM", "qwen2", layers=1) | {"num_nextn_predict_layers": 1}, sizes)
    return target, target


def _draft_model(shape: Shape) -> tuple[Model, Model]:
    # A target of one layer with a deeper draft would be refused as a swapped pair.
    return _cheapest_target(shape, layers=2)._replace(sizes={}), _qwen3(shape, DEEP_LAYERS)


def _dflash(shape: Shape) -> tuple[Model, Model]:
    ids = {"mask_token_id": 0, "target_layer_ids": list(range(DEEP_LAYERS))}
    config = _config(shape, "DFlashDraftModel", "qwen3", DEEP_LAYERS) | {"dflash_config": ids}
    sizes = _qwen3_layers(shape, DEEP_LAYERS)
    sizes |= {"fc.weight": (shape.hidden, DEEP_LAYERS * shape.hidden), "hidden_norm.weight": (shape.hidden,)}
    return _cheapest_target(shape, DEEP_LAYERS), Model(config, sizes)


def _dspark(shape: Shape) -> tuple[Model, Model]:
    target, dflash = _dflash(shape)
    config = _config(shape, "Qwen3DSparkModel", "qwen3", DEEP_LAYERS)
    config |= {"mask_token_id": 0, "target_layer_ids": list(range(DEEP_LAYERS)), "markov_rank": MARKOV_RANK}
    config["sample_from_anchor"] = True
    markov: Sizes = dict.fromkeys(["markov_w1.weight", "markov_w2.weight"], (shape.vocab, MARKOV_RANK))
    return target, Model(config, dflash.sizes | _within("markov_head", markov))


_PAIRS: dict[str, Callable[[Shape], tuple[Model, Model]]] = {  # each returns the target and the draft
    "eagle3": _eagle3,
    "eagle": _eagle,
    "mtp": _mtp,
    "draft_model": _draft_model,
    "dflash": _dflash,
    "dspark": _dspark,
}


def _cheapest_target(shape: Shape, layers: int) -> Model:
    """A draft may borrow its output layer, which then needs weights of the stored type."""
    return _qwen3(shape._replace(heads=shape.kv_heads, mlp=64), layers)


def _qwen3(shape: Shape, layers: int) -> Model:
    sizes = _within("model", _qwen3_layers(shape, layers) | {"embed_tokens.weight": (shape.vocab, shape.hidden)})
    return Model(_config(shape, "Qwen3ForCausalLM", "qwen3", layers) | {"tie_word_embeddings": True}, sizes)


def _config(shape: Shape, architecture: str, model_type: str, layers: int) -> dict[str, object]:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp,
        "vocab_size": shape.vocab,
    }


def _qwen3_layers(shape: Shape, layers: int) -> Sizes:
    layer = _layer(shape) | {f"self_attn.{name}_norm.weight": (shape.head_dim,) for name in "qk"}
    sizes: Sizes = {}
    for index in range(layers):
        sizes |= _within(f"layers.{index}", layer)
    return sizes | {"norm.weight": (shape.hidden,)}


def _layer(shape: Shape, input_width: int | None = None) -> Sizes:
    input_width = input_width or shape.hidden
    return {
        "input_layernorm.weight": (shape.hidden,),
        "self_attn.q_proj.weight": (shape.heads * shape.head_dim, input_width),
        "self_attn.k_proj.weight": (shape.kv_heads * shape.head_dim, input_width),
        "self_attn.v_proj.weight": (shape.kv_heads * shape.head_dim, input_width),
        "self_attn.o_proj.weight": (shape.hidden, shape.heads * shape.head_dim),
        "post_attention_layernorm.weight": (shape.hidden,),
        "mlp.gate_proj.weight": (shape.mlp, shape.hidden),
        "mlp.up_proj.weight": (shape.mlp, shape.hidden),
        "mlp.down_proj.weight": (shape.hidden, shape.mlp),
    }


def _within(module: str, sizes: Sizes) -> Sizes:
    return {f"{module}.{name}": size for name, size in sizes.items()}


def _random(sizes: Sizes, stored: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.ones(size, dtype=stored) for name, size in sizes.items()}
    for tensor in tensors.values():
        if tensor.dim() == 2:
            tensor.uniform_(-0.03, 0.03, generator=generator)
    if "d2t" in sizes:
        tensors["d2t"] = torch.arange(*sizes["d2t"])
    return tensors
