"""Block drafts: DFlash and DSpark."""

from graph_proposer.checkpoint.aux_layers import layer_ids
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.eagle import check_sharing
from graph_proposer.checkpoint.layout import Layout, attention, compare, linear, mlp, norms
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.vocabulary import check_vocabulary

# Those whose tensors we know, under the names that vLLM loads them by.
ARCHITECTURES = {"DFlashDraftModel", "Qwen3DSparkModel", "Qwen3OmniDSparkModel"}
# No draft depends on these. The confidence head serves adaptive verification, and a sink's bias goes to stock.
_NOT_COMPARED = "t2d", "d2t", "confidence_head.", "attention_sink_bias"


def check_block_draft(pair: Pair) -> None:
    head = pair.head
    is_renamed = head.architecture == "DSparkDraftModel" and head.get("model_type") == "qwen3"
    if head.architecture not in ARCHITECTURES and not is_renamed:
        pair.tensors = {}  # they may be a whole target's
        return pair.unknown_architecture(head.architecture)

    pair.tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in pair.tensors.items()}
    hidden, draft_size = head.hidden_size, head.number("draft_vocab_size", head.vocab_size)
    state_width = head.number("target_hidden_size", hidden)
    pair.check_width(state_width)
    layout = check_sharing(pair, draft_size) | norms("", ["norm", "hidden_norm"], hidden)
    check_vocabulary(pair, draft_size)
    states = _check_aux_layers(pair)
    _check_block(pair)
    pair.describe_rope(shares_positions=False)
    pair.describe_memory({name: x for name, x in pair.tensors.items() if name != "t2d"}, head.num_layers)
    if not pair.tensors:
        return

    if _setting(head, "use_aux_hidden_state") is not False:
        layout |= linear("fc", hidden, states * state_width)
    for index in range(head.num_layers):
        layout |= _layer(f"layers.{index}.", head)
    if pair.report.family == "dspark":
        rank = head.number("markov_rank")
        layout |= linear("markov_head.markov_w1", head.vocab_size, rank)
        layout |= linear("markov_head.markov_w2", draft_size, rank)
    tensors = {name: x for name, x in pair.tensors.items() if not any(part in name for part in _NOT_COMPARED)}
    compare(pair.report, layout, tensors, quantized=pair.quantized)


def _setting(head: Config, key: str) -> object:
    return head.section("dflash_config").get(key, head.get(key))


def _layer(prefix: str, head: Config) -> Layout:
    has_bias = bool(head.get("attention_bias"))
    layout = attention(prefix, head, qkv_bias=has_bias, o_bias=has_bias, qk_norm=True)
    layout |= mlp(f"{prefix}mlp.", head.hidden_size, head.number("intermediate_size"))
    return layout | norms(prefix, ("input_layernorm", "post_attention_layernorm"), head.hidden_size)


def _check_aux_layers(pair: Pair) -> int:
    """Returns the number of states that vLLM builds `fc` for. A trainer's own ids count a layer's output."""
    report, head, depth = pair.report, pair.head, pair.target.num_layers
    nested, name_them = head.section("dflash_config"), "Give the config the target_layer_ids that it was trained on."
    for key, value, offset in (
        ("eagle_aux_hidden_state_layer_ids", head.get("eagle_aux_hidden_state_layer_ids"), 0),
        ("dflash_config.target_layer_ids", nested.get("target_layer_ids"), 1),
        ("dspark_target_layer_ids", head.get("dspark_target_layer_ids"), 1),
        ("target_layer_ids", head.get("target_layer_ids"), 1),
        ("dflash_config.layer_ids", nested.get("layer_ids"), 0),
    ):
        if layers := [layer + offset for layer in layer_ids(pair, key, value)]:
            break
    else:
        report.fault("aux_layers", "The config does not say which of the target's layers feed the draft.", name_them)
        return head.num_layers

    summary = f"{layers} of the target's {depth}, set by {key}" + (", plus 1" if offset else "")
    report.fact("aux_layers", summary, ids=layers, is_default=False, key=key)
    if absent := [layer for layer in layers if not 0 <= layer <= depth]:
        message = f"The auxiliary layers {absent} do not exist: the target has ids 0 to {depth}."
        report.fault("aux_layers", message, f"Use a draft that was trained for this target. Or: {name_them}")
    elif len(set(layers)) < len(layers):
        report.fault("aux_layers", f"The auxiliary layers {layers} repeat, and the target gives each once.", name_them)
    elif layers != sorted(layers):
        message = f"The auxiliary layers are listed as {layers}, but vLLM joins them in ascending order."
        report.warn("aux_order", message, "If training joined them as listed, reorder the column blocks of fc.")
    return len(layers)


def _check_block(pair: Pair) -> None:
    report, head, is_dspark = pair.report, pair.head, pair.report.family == "dspark"
    mask = _setting(head, "mask_token_id")
    if type(mask) is not int or not 0 <= mask < head.vocab_size:
        message = f"The draft's mask_token_id is {mask!r}, and its token ids end at {head.vocab_size - 1}."
        report.fault("missing_setting", message, 'Set "mask_token_id" to the token that filled its blocks in training.')

    # For DSpark vLLM reads the top of the config alone.
    from_anchor = bool(head.get("sample_from_anchor", True) if is_dspark else _setting(head, "sample_from_anchor"))
    rows = "every row drafts, the anchor's too" if from_anchor else "the masks' rows draft, and not the anchor's"
    size = head.raw.get("block_size", _setting(head, "block_size"))
    trained_k = size - (not from_anchor) if type(size) is int else None
    summary = rows + (f"; trained for num_speculative_tokens {trained_k}" if trained_k else "")
    report.fact("block", summary, sample_from_anchor=from_anchor, trained_k=trained_k, mask_token_id=mask)
    if is_dspark and not head.is_written("sample_from_anchor"):
        report.warn(
            "ambiguous_setting",
            f"The config has no sample_from_anchor at its top, so {rows}. With the wrong layout few drafts pass.",
            f'If the draft was trained the other way, set "sample_from_anchor" to {str(not from_anchor).lower()}.',
        )
