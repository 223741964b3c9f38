"""EAGLE-3 and EAGLE-1 heads."""

from dataclasses import replace

from graph_proposer.checkpoint.aux_layers import check_aux_layers
from graph_proposer.checkpoint.draft_model import LAYER_KINDS
from graph_proposer.checkpoint.layout import Layout, compare, dense_layer, holds, linear, norms
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.report import some
from graph_proposer.checkpoint.vocabulary import check_vocabulary
from graph_proposer.checkpoint.wiring import check_wiring

# The heads whose tensors we know, under the names that vLLM loads them by, with their kind of layer.
_KINDS = {
    "Eagle3LlamaForCausalLM": "llama", "LlamaForCausalLMEagle3": "llama", "Eagle3MiniMaxM2ForCausalLM": "llama",
    "Eagle3Qwen2_5vlForCausalLM": "llama", "Eagle3Qwen3vlForCausalLM": "llama", "Eagle3Qwen3ForCausalLM": "qwen3",
    "EagleLlamaForCausalLM": "llama",
}  # fmt: skip


def _layer_kind(pair: Pair, prefix: str) -> str | None:
    name = pair.head.architecture
    name = name if name.startswith(prefix) or name.endswith("Eagle3") else prefix + name
    if name not in _KINDS and name.removeprefix(prefix) in LAYER_KINDS and not pair.has_a_class:
        pair.report.fault(
            "unknown_architecture",
            f"vLLM has no draft architecture {name!r}, unless a plugin adds it.",
            'If the head has Llama\'s layers, set "architectures" to ["LlamaForCausalLM"] and "model_type" to "llama".',
        )
        pair.is_known = False
    elif name not in _KINDS:
        pair.unknown_architecture(name)
    else:
        pair.check_activation()
    return _KINDS.get(name)


def check_eagle3(pair: Pair) -> None:
    head, report = pair.head, pair.report
    pair.tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in pair.tensors.items()}
    kind = _layer_kind(pair, "Eagle3")
    check_wiring(pair, kind)
    hidden, draft_size = head.hidden_size, head.number("draft_vocab_size", head.vocab_size)
    state_width = head.number("target_hidden_size", hidden)
    uses_aux = head.section("eagle_config").get("use_aux_hidden_state", True)
    pair.check_width(state_width if uses_aux else hidden)
    layout = check_sharing(pair, draft_size) | norms("", ["norm"], hidden)
    check_vocabulary(pair, draft_size)

    if uses_aux:
        states = check_aux_layers(pair, counts_top_level=kind != "llama")
        layout |= linear("fc", hidden, states * state_width)
        if head.section("eagle_config").get("norm_before_fc", head.get("norm_before_fc")):
            layout |= norms("", ["input_norm"], states * state_width)
        if head.get("fc_norm"):
            layout |= norms("fc_norm.", map(str, range(states)), state_width)
    else:
        report.fact("aux_layers", "none: the head reads the target's last state", ids=[], is_default=False, key=None)
    pair.describe_rope()

    tensors = {name: tensor for name, tensor in pair.tensors.items() if name != "t2d"}
    pair.describe_memory(tensors, head.num_layers)
    if kind is None or not tensors:
        return
    tensors.pop("d2t", None)
    for part, cure in (
        ("mask_hidden", "vLLM does not draft in parallel with EAGLE-3. Use a head that drafts token by token."),
        ("input_norm.", 'Set "norm_before_fc" to true if the head was trained with this norm, or else remove it.'),
        ("fc.", 'Remove "use_aux_hidden_state": false from eagle_config if the head was trained on auxiliary states.'),
    ):
        if f"{part}weight" not in layout and (dropped := [name for name in tensors if name.startswith(part)]):
            report.fault("ignored_tensors", f"vLLM drops {some(dropped)}, which lowers acceptance.", cure)
            tensors = {name: tensor for name, tensor in tensors.items() if name not in dropped}

    # The EAGLE-3 layer builds its own qkv_proj, which heeds attention_bias alone.
    layer = replace(head, values=head.values | {"qkv_bias": bool(head.get("attention_bias"))})
    for index in range(head.num_layers):
        layout |= dense_layer(f"layers.{index}.", layer, kind, inputs=hidden if index else 2 * hidden)
        layout |= norms(f"layers.{index}.", ["hidden_norm"], hidden)
        if index and f"layers.{index}.hidden_norm.weight" not in tensors:  # built, but only the first is used
            del layout[f"layers.{index}.hidden_norm.weight"]
    compare(pair, layout, tensors)


def check_eagle1(pair: Pair) -> None:
    head, hidden = pair.head, pair.head.hidden_size
    kind = _layer_kind(pair, "Eagle")
    check_wiring(pair, kind)
    pair.check_width(hidden)
    layout = check_sharing(pair, head.vocab_size) | linear("fc", hidden, 2 * hidden, "fc.bias" in pair.tensors)
    check_vocabulary(pair, head.vocab_size)
    pair.describe_rope()
    pair.describe_memory(pair.tensors, head.num_layers)
    if kind is None or not pair.tensors:
        return
    if holds(pair.tensors, "lm_head"):
        pair.report.fault(
            "left_over_tensors",
            "vLLM's EAGLE-1 module has no lm_head of its own, and fails to load a checkpoint that holds one.",
            "Remove lm_head if it is a copy of the target's.",
            stops_start_up=False,  # vLLM's loader has the last word
        )
    for index in range(head.num_layers):
        layout |= dense_layer(f"layers.{index}.", head, kind)
    del layout["layers.0.input_layernorm.weight"]
    compare(pair, layout, pair.tensors)


def check_sharing(pair: Pair, draft_size: int) -> Layout:
    """Returns the layout of whichever of the two layers the head brings."""
    if not pair.tensors:
        return {}
    head, target = pair.head, pair.target
    layout: Layout = {}
    pair.describe_sharing(own_embedding=holds(pair.tensors, "embed_tokens"), own_lm_head=holds(pair.tensors, "lm_head"))
    # A head that is for another target altogether has been told so already.
    is_narrowed = head.hidden_size != head.get("target_hidden_size", head.hidden_size)
    for name, rows in (("embed_tokens", head.vocab_size), ("lm_head", draft_size)):
        if holds(pair.tensors, name):
            layout |= linear(name, rows, head.hidden_size)
        elif is_narrowed or rows not in (head.vocab_size, target.vocab_size):
            pair.report.fault(
                "cannot_share",
                f"The head has no {name}, and needs one of {[rows, head.hidden_size]}, but the target's is "
                f"{[target.vocab_size, target.hidden_size]}.",
                f"Export the head again with its own {name}.weight.",
            )
    return layout
