"""The names and shapes that vLLM's own loader is asked about."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.values import is_zero
from graph_proposer.checkpoint.weights import Stored

Tensors = Mapping[str, Stored]
Settings = dict[str, Any]  # keys of a config.json, with their values

# vLLM loads each group into one parameter.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_PACKED = "qweight", "weight_packed"
# What quantizers store beside a weight, or for the KV cache.
_OF_A_QUANTIZER = re.compile(
    r"(^|\.)(qzeros|g_idx|quant_bias|SCB|weight_\w+|weight\.\w[\w.]*|\w*(scale|offset|zero_point)\w*)$"
)
_NOT_FOR_THE_LOADER = re.compile(r"^(d2t|t2d)$|rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)")


@dataclass
class Inventory:
    """It holds no values, so the front end can send it to the workers."""

    shapes: dict[str, tuple[int, ...]]  # by the names that the weights would have if they were not quantized
    packed: set[str]  # the weights among them whose stored shape says nothing
    zero_biases: set[str]  # vLLM may drop these. GPTQ writes one for every layer
    optional: str  # matches the parameters of vLLM's module that the files need not fill
    is_known: bool  # whether we have rules for the draft's class
    is_quantized: bool
    is_quantized_for_ascend: bool
    is_inside_target: bool  # the head's config is then the target's too
    is_speculators: bool
    guesses: list[Settings] = field(default_factory=list)  # changes to the config that might cure a misfit


def holds(tensors: Tensors, module: str) -> bool:
    return any(f"{module}.{kind}" in tensors for kind in ("weight", *_PACKED))


def unquantized_shapes(tensors: Tensors, *, is_quantized: bool) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    """Returns the `shapes` and the `packed` of an Inventory."""
    shapes, packed = {}, set()
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if is_quantized and (kind in _PACKED or (kind == "weight" and "int" in tensor.dtype)):
            shapes[f"{module}.weight"] = tensor.shape
            packed.add(f"{module}.weight")
        elif not (_NOT_FOR_THE_LOADER.search(name) or (is_quantized and _OF_A_QUANTIZER.search(name))):
            shapes[name] = tensor.shape
    return shapes, packed


def zero_biases(tensors: Tensors) -> set[str]:
    return {name for name, tensor in tensors.items() if name.endswith(".bias") and is_zero(tensor)}


def sizes_in(tensors: Tensors, config: Config) -> Settings:
    """Returns the sizes of a decoder's layers that its tensors show, where its config has others."""

    def rows(module: str) -> int:
        return next((x.shape[0] for name, x in tensors.items() if name.endswith(f"{module}.weight") and x.shape), 0)

    layers = {match[1] or "0" for name in tensors if (match := re.search(r"midlayer\.|layers\.(\d+)\.", name))}
    head_dim = rows("q_proj") // config.number("num_attention_heads")
    stored_and_configured = {
        "head_dim": (head_dim, config.head_dim),
        "num_key_value_heads": (head_dim and rows("k_proj") // head_dim, config.num_kv_heads),
        "intermediate_size": (rows("mlp.up_proj"), config.get("intermediate_size")),
        "num_hidden_layers": (len(layers), config.num_layers),
    }
    return {key: stored for key, (stored, configured) in stored_and_configured.items() if stored not in (0, configured)}
