"""The files of a DFlash draft, and the checks that all block drafts have in common."""

import re

from graph_proposer.checkpoint.aux_layers import AUX_KEY, check_existence, check_order, chosen_layers
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Settings, Tensors, holds
from graph_proposer.checkpoint.pair import BORROWED, Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.quantization import check_copied_quantization
from graph_proposer.checkpoint.trainers import check_rotation
from graph_proposer.checkpoint.vocabulary import check_sharing, check_vocabulary
from graph_proposer.checkpoint.wording import some
from graph_proposer.families.dflash.training import check_causality, check_embedding_scale
from graph_proposer.families.family import FileRules

ARCHITECTURE = "DFlashDraftModel"
ANCHOR_KEY = "sample_from_anchor"
ROWS = {True: "every row drafts, the anchor's too", False: "the masks' rows draft, and not the anchor's"}
# A trainer's own ids count a layer's output, so vLLM adds one to them.
_AUX_KEYS = {
    AUX_KEY: 0,
    "dflash_config.target_layer_ids": 1,
    "dspark_target_layer_ids": 1,
    "target_layer_ids": 1,
    "dflash_config.layer_ids": 0,
}
# The confidence head changes no draft, and a draft with attention sinks goes to stock.
_NOT_COMPARED = r"confidence_head\.|attention_sink_bias"
_DFLASH2_KEYS = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"


def is_named(head: Config) -> bool:
    """Whether the config names a block draft. vLLM has several that share DFlash's method."""
    return bool(re.search("dflash|dspark|dspine|lilicorr|xpress", head.written_names.lower()))


def has_block_tensors(tensors: Tensors) -> bool:
    """Only a block draft has one norm for the target's states outside its layers."""
    return holds(tensors, "hidden_norm")


def may_be_a_variant(pair: Pair) -> bool:
    """vLLM has many block drafts, some of them inside their target. Only an EAGLE head is plainly none."""
    return not (is_named(pair.head) or has_block_tensors(pair.tensors) or "Eagle" in pair.head.written_names)


def from_speculators(head: Config) -> Settings:
    if head.speculators_type == "dflash2":
        return {}
    return Config(head.name, head.raw).pick("mask_token_id") | {
        "architectures": [ARCHITECTURE],
        AUX_KEY: head.raw.get("aux_hidden_state_layer_ids"),
        ANCHOR_KEY: bool(head.raw.get(ANCHOR_KEY)),
    }


def _check(pair: Pair) -> None:
    from_anchor = any(anchor_claims(pair).values())
    _check_dflash2(pair)
    if check_block_class(pair, [ARCHITECTURE]):
        check_block_draft(pair, from_anchor=from_anchor)
        check_causality(pair, vllm_reads_the_key=True)
    else:
        _check_block(pair, from_anchor=from_anchor)  # all variants lay their block out alike


def check_block_class(pair: Pair, known: list[str]) -> bool:
    """As `Pair.check_class`. The first of `known` is the usual name."""
    is_plain = has_block_tensors(pair.tensors) and any("self_attn.q_norm" in name for name in pair.tensors)
    usual = {"architectures": known[:1], "model_type": "qwen3"} if is_plain else None
    if pair.check_class(pair.head.architecture, known, usual):
        return True
    pair.tensors = {}  # they may be a whole target's
    return False


def check_block_draft(pair: Pair, *, from_anchor: bool, guesses: Settings | None = None) -> None:
    """Checks a block draft with Qwen3's layers."""
    head = pair.head
    draft_size = head.number("draft_vocab_size", head.vocab_size)
    pair.check_width(head.number("target_hidden_size", head.hidden_size))
    check_sharing(pair, draft_size)
    check_vocabulary(pair, draft_size)
    _check_aux_layers(pair)
    _check_mask(pair)
    _check_block(pair, from_anchor=from_anchor)
    check_rotation(pair)
    check_embedding_scale(pair, has_own_embedding=holds(pair.tensors, "embed_tokens"))
    check_copied_quantization(pair)
    pair.check_activation()
    pair.describe_rope()
    pair.describe_memory(pair.tensors, head.num_layers)
    pair.take_inventory(
        {name: tensor for name, tensor in pair.tensors.items() if not re.search(_NOT_COMPARED, name)},
        optional=f"{BORROWED}|{_NOT_COMPARED}|mask_embedding",
        guesses=[*pair.flipped("attention_bias"), guesses or {}],
    )


def anchor_claims(pair: Pair, more: dict[str, bool] | None = None) -> dict[str, bool]:
    """Returns each place where the config says whether the anchor's row drafts, with what it says there.

    With the wrong answer almost no draft is accepted, so places that disagree are a fault.
    """
    written = Config(pair.head.name, pair.head.raw or pair.head.values)
    places = {
        f'"{ANCHOR_KEY}"': written.get(ANCHOR_KEY),
        f'"{ANCHOR_KEY}" in dflash_config': written.section("dflash_config").get(ANCHOR_KEY),
    }
    claims = {place: bool(value) for place, value in places.items() if value is not None} | (more or {})
    if len(set(claims.values())) > 1:
        message = f"{' and '.join(claims)} disagree on whether the anchor's row drafts."
        cure = f'Keep only "{ANCHOR_KEY}", with the value that it was trained with.'
        pair.report.add(Finding.AMBIGUOUS_SETTING, message, cure)
    return claims


def _setting(head: Config, key: str) -> object:
    return head.section("dflash_config").get(key, head.get(key))


def _check_aux_layers(pair: Pair) -> None:
    report = pair.report
    layers, key = chosen_layers(pair, _AUX_KEYS)
    cure = f'Set "{key or "target_layer_ids"}" to the layers that it was trained on.'
    if key is None:
        message = "The config does not say which of the target's layers feed the draft."
        return report.add(Finding.AUX_LAYERS, message, cure)

    summary = f"{layers} of the target's {pair.target.num_layers}, set by {key}"
    report.fact("aux_layers", summary + (", plus 1" if _AUX_KEYS[key] else ""), ids=layers, is_default=False, key=key)
    if not check_existence(pair, layers, key):
        return
    if len(set(layers)) < len(layers):
        report.add(Finding.AUX_LAYERS, f"The auxiliary layers {layers} repeat, and the target gives each once.", cure)
    else:
        check_order(pair, layers, key)


def _check_dflash2(pair: Pair) -> None:
    head = pair.head
    if head.architecture != "DFlash2DraftModel" and head.speculators_type != "dflash2":
        return
    given = head.raw if head.speculators_type else head.section("dflash_config")
    place = "the config" if head.speculators_type else "dflash_config"
    if absent := [key for key in _DFLASH2_KEYS if given.get(key) is None]:
        message = f"The draft lacks {some(absent)} in {place}, and vLLM has no defaults for DFlash2."
        pair.report.add(Finding.MISSING_SETTING, message, f"Add {some(absent)} there, as the draft was trained.")
    check_rotation(pair)
    check_causality(pair, vllm_reads_the_key=True)


def _check_mask(pair: Pair) -> None:
    mask = _setting(pair.head, "mask_token_id")
    if type(mask) is not int or not 0 <= mask < pair.head.vocab_size:
        message = f"The draft's mask_token_id is {mask!r}, and its token ids end at {pair.head.vocab_size - 1}."
        cure = 'Set "mask_token_id" to the token that filled its blocks in training.'
        pair.report.add(Finding.MISSING_SETTING, message, cure)


def _check_block(pair: Pair, *, from_anchor: bool) -> None:
    report, head = pair.report, pair.head
    size = head.raw.get("block_size", _setting(head, "block_size"))
    trained_k = None
    if type(size) is int:
        trained_k = size if from_anchor else size - 1
    summary = ROWS[from_anchor] + (f"; trained for num_speculative_tokens {trained_k}" if trained_k else "")
    mask = _setting(head, "mask_token_id")
    report.fact("block", summary, sample_from_anchor=from_anchor, trained_k=trained_k, mask_token_id=mask)
    if trained_k and pair.k and pair.k != trained_k:
        report.add(
            Finding.UNTRAINED_K,
            f"The draft was trained for {trained_k} tokens a round and is to run with {pair.k}. Where a block's rows "
            "see each other, that can change every draft and cost much acceptance.",
            f'Set "num_speculative_tokens" to {trained_k}. For a longer lookup, set "head_steps" to that instead.',
        )


RULES = FileRules(
    check=_check,
    is_evident=lambda head, tensors: is_named(head) or has_block_tensors(tensors),
    is_named=is_named,
    may_be_a_variant=may_be_a_variant,
    from_speculators=from_speculators,
)
