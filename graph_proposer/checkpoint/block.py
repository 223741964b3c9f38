"""Block drafts: DFlash and DSpark."""

from graph_proposer.checkpoint.aux_layers import check_order, layer_ids
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.eagle import check_sharing
from graph_proposer.checkpoint.layout import Layout, attention, compare, holds, linear, mlp, norms
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.quantization import check_copied_quantization
from graph_proposer.checkpoint.report import some
from graph_proposer.checkpoint.trainers import check_causality, check_embedding_scale, check_rotation
from graph_proposer.checkpoint.vocabulary import check_vocabulary

# Those whose tensors we know, under the names that vLLM loads them by.
ARCHITECTURES = {"DFlashDraftModel", "Qwen3DSparkModel", "Qwen3OmniDSparkModel"}
# No draft depends on these. The confidence head serves adaptive verification, and a sink's bias goes to stock.
_NOT_COMPARED = "t2d", "d2t", "confidence_head.", "attention_sink_bias"
_DFLASH2_KEYS = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
_ROWS = {True: "every row drafts, the anchor's too", False: "the masks' rows draft, and not the anchor's"}


def check_block_draft(pair: Pair) -> None:
    head = pair.head
    is_renamed = head.architecture == "DSparkDraftModel" and head.get("model_type") == "qwen3"
    if head.architecture not in ARCHITECTURES and not is_renamed:
        pair.tensors = {}  # they may be a whole target's
        _check_dflash2(pair)
        if pair.report.family == "dflash":  # all its variants lay their block out alike
            _check_block(pair)
        return pair.unknown_architecture(head.architecture)

    pair.tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in pair.tensors.items()}
    hidden, draft_size = head.hidden_size, head.number("draft_vocab_size", head.vocab_size)
    state_width = head.number("target_hidden_size", hidden)
    pair.check_width(state_width)
    layout = check_sharing(pair, draft_size) | norms("", ["norm", "hidden_norm"], hidden)
    check_vocabulary(pair, draft_size)
    states = _check_aux_layers(pair)
    _check_mask(pair)
    _check_block(pair)
    check_rotation(pair)
    check_causality(pair)
    check_embedding_scale(pair, has_own_embedding=holds(pair.tensors, "embed_tokens"))
    check_copied_quantization(pair)
    pair.check_activation()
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
    compare(pair, layout, tensors)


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
    else:
        check_order(pair, layers)
    return len(layers)


def _check_dflash2(pair: Pair) -> None:
    head = pair.head
    if head.architecture == "DFlash2DraftModel" or head.raw.get("speculators_model_type") == "dflash2":
        is_speculators = "speculators_model_type" in head.raw
        given, place = (head.raw, "the config") if is_speculators else (head.section("dflash_config"), "dflash_config")
        if absent := [key for key in _DFLASH2_KEYS if given.get(key) is None]:
            message = f"The draft lacks {some(absent)} in {place}, and vLLM has no defaults for DFlash2."
            pair.report.fault("missing_setting", message, "Add the values that it was trained with.")
        check_rotation(pair)
        check_causality(pair)


def _check_mask(pair: Pair) -> None:
    mask, size = _setting(pair.head, "mask_token_id"), pair.head.vocab_size
    if type(mask) is not int or not 0 <= mask < size:
        message = f"The draft's mask_token_id is {mask!r}, and its token ids end at {size - 1}."
        cure = 'Set "mask_token_id" to the token that filled its blocks in training.'
        pair.report.fault("missing_setting", message, cure)


def _check_block(pair: Pair) -> None:
    report, head, from_anchor = pair.report, pair.head, _samples_from_anchor(pair)
    size = head.raw.get("block_size", _setting(head, "block_size"))
    trained_k = size - (not from_anchor) if type(size) is int else None
    summary = _ROWS[from_anchor] + (f"; trained for num_speculative_tokens {trained_k}" if trained_k else "")
    mask = _setting(head, "mask_token_id")
    report.fact("block", summary, sample_from_anchor=from_anchor, trained_k=trained_k, mask_token_id=mask)
    if trained_k and pair.k and pair.k != trained_k:
        report.warn(
            "untrained_k",
            f"The draft was trained for {trained_k} tokens a round and is to run with {pair.k}. Where a block's rows "
            "see each other, that can change every draft and cost much acceptance.",
            f'Set "num_speculative_tokens" to {trained_k}.',
        )


def _samples_from_anchor(pair: Pair) -> bool:
    """With the wrong answer almost no draft is accepted."""
    head, key, is_dspark = pair.head, "sample_from_anchor", pair.report.family == "dspark"
    written = head.raw or head.values
    bonus = written.get("dspark_bonus_anchor") if is_dspark else None
    claims = {
        f'"{key}"': written.get(key),
        f'"{key}" in dflash_config': Config(head.name, written).section("dflash_config").get(key),
        '"dspark_bonus_anchor"': None if bonus is None else not bonus,
    }
    claims = {place: bool(value) for place, value in claims.items() if value is not None}
    # For DSpark vLLM reads the top of the config alone.
    used = bool(head.get(key, True)) if is_dspark else any(claims.values())
    if len(set(claims.values())) > 1:
        message = f"{' and '.join(claims)} disagree on whether the anchor's row drafts."
        pair.report.fault("ambiguous_setting", message, f'Keep only "{key}", with the value that it was trained with.')
    elif claims and used not in claims.values():
        pair.override("ignored_setting", f"vLLM ignores {' and '.join(claims)}", key, not used)
        return not used
    elif is_dspark and not claims:  # DeepSeek's own drafts have no such key and work, so this cannot be refused
        pair.report.warn(
            "ambiguous_setting",
            f"The config has no {key}, so {_ROWS[used]}. With the wrong layout few drafts pass.",
            f'If the draft was trained the other way, set "{key}" to {str(not used).lower()}.',
        )
    return used
