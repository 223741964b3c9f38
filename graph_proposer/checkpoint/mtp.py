"""Multi-token prediction heads, which live inside the target's checkpoint."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.layout import Layout, attention, compare, linear, mlp, norms
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.quantization import check_unquantized_layers
from graph_proposer.checkpoint.weights import Stored


def _latent_attention(prefix: str, config: Config) -> Layout:
    prefix, hidden, heads = f"{prefix}self_attn.", config.hidden_size, config.number("num_attention_heads")
    rank, rotated, plain, value = map(
        config.number, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    )
    layout = linear(f"{prefix}kv_a_proj_with_mqa", rank + rotated, hidden) | norms(prefix, ["kv_a_layernorm"], rank)
    layout |= linear(f"{prefix}kv_b_proj", heads * (plain + value), rank)
    layout |= linear(f"{prefix}o_proj", hidden, heads * value)
    if not (query_rank := config.get("q_lora_rank")):
        return layout | linear(f"{prefix}q_proj", heads * (plain + rotated), hidden)
    layout |= linear(f"{prefix}q_a_proj", query_rank, hidden) | norms(prefix, ["q_a_layernorm"], query_rank)
    return layout | linear(f"{prefix}q_b_proj", heads * (plain + rotated), query_rank)


def _glm_attention(prefix: str, config: Config) -> Layout:
    return attention(prefix, config, qkv_bias=config.get("attention_bias"), qk_norm=config.get("use_qk_norm"))


def _gated_attention(prefix: str, config: Config) -> Layout:
    gated = config.get("attn_output_gate", True)
    return attention(prefix, config, qkv_bias=config.get("qkv_bias"), qk_norm=True, gated=gated)


@dataclass(frozen=True)
class _Style:
    """In the names, `{i}` counts the modules from 0, and `{n}` from the target's depth."""

    prefix: str
    block: str
    norms: tuple[str, ...]
    projection: str
    attention: Callable[[str, Config], Layout]


_DEEPSEEK_NAMES = "model.layers.{n}.", "", ("enorm", "hnorm", "shared_head.norm"), "eh_proj"
_DEEPSEEK = _Style(*_DEEPSEEK_NAMES, _latent_attention)
_QWEN = _Style("mtp.", "layers.{i}.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), "fc", _gated_attention)
_STYLES = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite"), _DEEPSEEK),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN),
    "glm4_moe": _Style(*_DEEPSEEK_NAMES, _glm_attention),
    "mimo": _Style(
        "model.mtp_layers.{i}.", "", ("token_layernorm", "hidden_layernorm", "final_layernorm"), "input_proj",
        lambda prefix, config: attention(prefix, config, qkv_bias=True),
    ),
    "ernie4_5_moe": _Style(
        "model.", "mtp_block.{i}.", ("mtp_emb_norm.{i}", "mtp_hidden_norm.{i}"), "mtp_linear_proj.{i}",
        lambda prefix, config: attention(prefix, config, qkv_bias=config.get("use_bias")),
    ),
}  # fmt: skip
# Sound where they appear, but particular to one model or release.
_OPTIONAL = re.compile(r"\.(embed_tokens|shared_head\.head|indexer|shared_expert_gate)\.|e_score_correction_bias$")
_SHARED_EXPERTS = "n_shared_experts", "moe_num_shared_experts"
_COUNTS = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules", "num_mtp_layers"


def is_head_tensor(config: Config, name: str) -> bool:
    layer = re.match(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.", name)
    return "mtp" in name or "nextn" in name or bool(layer and int(layer[1]) >= config.num_layers)


def num_modules(config: Config) -> int:
    return next((config.number(key) for key in _COUNTS if config.get(key)), 0)


def check_mtp(pair: Pair) -> None:
    head, report, modules = pair.head, pair.report, num_modules(pair.head)
    style = _STYLES.get(str(head.get("model_type")))
    if style is _QWEN and all(head.get(key) is None for key in _COUNTS):  # Qwen3-Next's config has no count
        modules = 1
    is_bare = pair.is_read and not pair.tensors
    pair.is_known = style is not None
    # An unknown family may name its count otherwise. And a head of its own may name its tensors as it likes.
    if (is_bare or not modules) if style else (is_bare and head.name == pair.target.name):
        why = "its checkpoint holds no MTP tensors" if is_bare else "its config counts no modules"
        report.fault(
            "no_mtp_head",
            f"{head.name!r} has no MTP head: {why}.",
            "Name a separate head, or use a release of the model that kept its MTP weights: fine-tuned and quantized "
            "copies often drop them.",
        )
        return
    if style:
        pair.check_width(head.hidden_size)
        pair.describe_sharing(own_embedding=False, own_lm_head=False)
    else:
        pair.unknown_architecture(head.architecture)
    size = head.vocab_size
    report.fact("vocabulary", f"the target's {size} tokens", draft_size=size, target_size=size, has_d2t=False)
    pair.describe_rope()

    # vLLM replaces the head's embedding and lm_head by the target's.
    own = {name: x for name, x in pair.tensors.items() if "embed_tokens" not in name and ".head." not in name}
    pair.describe_memory(own, modules)
    check_unquantized_layers(pair)
    if style is None or not pair.tensors:
        return

    layout: Layout = {}
    tensors = {name.replace("model.language_model.", "model."): x for name, x in pair.tensors.items()}
    for index in range(modules):
        layout |= _module(head, style, index, tensors)
    tensors = {name: x for name, x in tensors.items() if not _OPTIONAL.search(name)}
    compare(pair, layout, tensors)


def _module(config: Config, style: _Style, index: int, tensors: dict[str, Stored]) -> Layout:
    hidden, numbers = config.hidden_size, {"i": index, "n": config.num_layers + index}
    prefix = style.prefix.format(**numbers)
    block = prefix + style.block.format(**numbers)
    layout = norms(prefix, (name.format(**numbers) for name in style.norms), hidden)
    layout |= linear(prefix + style.projection.format(**numbers), hidden, 2 * hidden)
    layout |= norms(block, ("input_layernorm", "post_attention_layernorm"), hidden)
    return layout | style.attention(block, config) | _feed_forward(f"{block}mlp.", config, tensors)


def _feed_forward(prefix: str, config: Config, tensors: dict[str, Stored]) -> Layout:
    hidden, stored = config.hidden_size, [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    if not any(name.startswith(("experts.", "gate.")) for name in stored):
        return mlp(
            prefix,
            hidden,
            config.number("intermediate_size", config.get("moe_intermediate_size")),
            config.get("use_bias"),
        )

    key = next((key for key in ("n_routed_experts", "moe_num_experts") if config.get(key)), "num_experts")
    experts, width = config.number(key), config.number("moe_intermediate_size")
    layout = linear(f"{prefix}gate", experts, hidden)
    if shared := next((config.number(key) for key in _SHARED_EXPERTS if config.get(key)), 0):
        layout |= mlp(f"{prefix}shared_experts.", hidden, shared * width, config.get("use_bias"))
    elif shared_width := config.get("shared_expert_intermediate_size"):
        layout |= mlp(f"{prefix}shared_expert.", hidden, shared_width)
    if stacked := [prefix + name for name in stored if re.match(r"experts\.\D", name)]:  # all experts in one tensor
        return layout | {name: tensors[name].shape for name in stacked}
    for expert in range(experts):
        layout |= mlp(f"{prefix}experts.{expert}.", hidden, width)
    return layout
