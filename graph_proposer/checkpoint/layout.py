"""The tensors that vLLM's modules expect, against those that a checkpoint holds."""

import re
from collections.abc import Iterable

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.report import some
from graph_proposer.checkpoint.values import is_zero
from graph_proposer.checkpoint.weights import Stored

Layout = dict[str, tuple[int, ...]]

_PACKED = "qweight", "weight_packed"
# What quantizers store beside a weight, or for the KV cache.
_QUANTIZERS = re.compile(
    r"(^|\.)(qweight|qzeros|g_idx|quant_bias|SCB|weight_\w+|weight\.\w[\w.]*|\w*(scale|offset|zero_point)\w*)$"
)
_ROTARY_TABLES = re.compile(r"rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)")
_NO_SETTING = "No setting gives vLLM's layer this bias, so use a head that was trained without it."
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def linear(name: str, rows: int, columns: int, bias: bool = False) -> Layout:
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def norms(prefix: str, names: Iterable[str], width: int) -> Layout:
    return {f"{prefix}{name}.weight": (width,) for name in names}


def mlp(prefix: str, hidden: int, width: int, bias: bool = False) -> Layout:
    layout = linear(f"{prefix}gate_proj", width, hidden, bias) | linear(f"{prefix}up_proj", width, hidden, bias)
    return layout | linear(f"{prefix}down_proj", hidden, width, bias)


def attention(
    prefix: str,
    config: Config,
    *,
    inputs: int | None = None,
    qkv_bias: bool = False,
    o_bias: bool = False,
    qk_norm: bool = False,
    gated: bool = False,
) -> Layout:
    prefix, inputs = f"{prefix}self_attn.", inputs or config.hidden_size
    query, key = config.number("num_attention_heads") * config.head_dim, config.num_kv_heads * config.head_dim
    layout = linear(f"{prefix}o_proj", config.hidden_size, query, o_bias)
    for name, rows in (("q", query * (2 if gated else 1)), ("k", key), ("v", key)):
        layout |= linear(f"{prefix}{name}_proj", rows, inputs, qkv_bias)
    return layout | norms(prefix, ("q_norm", "k_norm") if qk_norm else (), config.head_dim)


def dense_layer(prefix: str, config: Config, kind: str, inputs: int | None = None) -> Layout:
    """A decoder layer of vLLM's "llama", "qwen2" or "qwen3" kind."""
    has_bias = bool(config.get("attention_bias"))
    if kind == "llama":
        o_bias = has_bias or bool(config.get("bias"))
        layout = attention(prefix, config, inputs=inputs, qkv_bias=config.get("qkv_bias", o_bias), o_bias=o_bias)
    else:
        qk_norm = config.get("qk_norm", kind == "qwen3")
        layout = attention(prefix, config, inputs=inputs, qkv_bias=has_bias or kind == "qwen2", qk_norm=qk_norm)
    mlp_bias = kind == "llama" and config.get("mlp_bias", False)
    layout |= mlp(f"{prefix}mlp.", config.hidden_size, config.number("intermediate_size"), mlp_bias)
    return layout | norms(prefix, ("input_layernorm", "post_attention_layernorm"), config.hidden_size)


def holds(tensors: dict[str, Stored], module: str) -> bool:
    return any(f"{module}.{kind}" in tensors for kind in ("weight", *_PACKED))


def _fused_as_stored(layout: Layout, tensors: dict[str, Stored]) -> Layout:
    """vLLM takes its fused layers whole as well as in parts."""
    layout = dict(layout)
    for module in {name.rpartition(".")[0] for name in tensors}:
        parent, _, leaf = module.rpartition(".")
        for kind in ("weight", "bias") if leaf in FUSED else ():
            parts = [f"{parent}.{part}.{kind}" for part in FUSED[leaf]]
            if all(part in layout for part in parts):
                shapes = [layout.pop(part) for part in parts]
                layout[f"{module}.{kind}"] = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    return layout


def compare(pair: Pair, layout: Layout, tensors: dict[str, Stored]) -> None:
    report, quantized, is_mtp = pair.report, pair.quantized, pair.report.family == "mtp"
    layout = _fused_as_stored(layout, tensors)
    missing, misshapen = [], []
    for name, shape in layout.items():
        if name not in tensors:
            if not (quantized and name.endswith(".weight") and holds(tensors, name.removesuffix(".weight"))):
                missing.append(name)
        elif tensors[name].shape != shape and not (quantized and "int" in tensors[name].dtype):  # those may be packed
            misshapen.append(name)
    extras = [name for name in tensors if name not in layout and not _ROTARY_TABLES.search(name)]
    if quantized:
        extras = [name for name in extras if not _QUANTIZERS.search(name)]
    biases = [name for name in extras if name.endswith(".bias")]
    extras = [name for name in extras if name not in biases]

    if missing:
        cure = "Export the head again with them, or correct the config that asks for them."
        if all(name.endswith(".bias") for name in missing):
            cure = 'Set "attention_bias", "bias" or "mlp_bias" to false in its config: vLLM takes "bias" for attention.'
        report.fault("missing_tensors", f"The checkpoint lacks {some(missing)}, which would stay uninitialized.", cure)
    if misshapen:
        first, others = misshapen[0], f" Also wrong: {some(misshapen[1:])}." if misshapen[1:] else ""
        report.fault(
            "wrong_shape",
            f"{first!r} is {list(tensors[first].shape)}, but the config makes it {list(layout[first])}.{others}",
            "Give the config the sizes that the head was trained with; head_dim is often the one left out.",
        )
    if extras:
        report.fault(
            "left_over_tensors",
            f"vLLM has no place for {some(extras)}.",
            _cure_for_extras(extras, layout),
            # The MTP families' loaders differ in what they skip, and a quantizer may have tensors that we do not know.
            stops_start_up=not (is_mtp or quantized),
        )
    if pair.is_quantized_for_ascend:  # its quantizer adds biases of its own, and vllm-ascend loads those of the norms
        biases = [name for name in biases if not name.endswith("norm.bias")]
    if biases := [name for name in biases if not is_zero(tensors[name])]:  # GPTQ writes zeros for every layer
        message = f"vLLM silently drops {some(biases)}, which lowers acceptance."
        cure = _NO_SETTING if is_mtp else _cure_for_biases(biases)  # an MTP head's config is the target's too
        report.fault("ignored_tensors", message, cure, stops_start_up=not pair.is_quantized_for_ascend)


def _cure_for_biases(names: list[str]) -> str:
    layers = {name.split(".")[-2] for name in names}
    if layers == {"q_proj", "k_proj", "v_proj"}:
        return 'Set "attention_bias" to true in the config. A Llama layer then also needs an o_proj.bias: add zeros.'
    if all(layer.endswith("_proj") for layer in layers):
        return 'Set "attention_bias" or "mlp_bias" to true in the config.'
    return _NO_SETTING


def _cure_for_extras(extras: list[str], layout: Layout) -> str:
    if any(name.partition(".")[2].replace("midlayer.", "layers.0.") in layout for name in extras):
        return f"Save the tensors without the prefix {extras[0].partition('.')[0] + '.'!r}."
    for part, cure in (
        ("fc_norm.", 'Set "fc_norm" to true in the config.'),
        ("q_norm.", 'Set "architectures" to ["Qwen3ForCausalLM"] and "model_type" to "qwen3", for its q and k norms.'),
        ("scale", 'If the head is quantized, give its config a "quantization_config".'),
    ):
        if any(part in name for name in extras):
            return cure
    return "Correct the config (num_hidden_layers, architectures), or remove them if the head does not use them."
