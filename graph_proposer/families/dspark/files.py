"""The files of a DSpark draft: a DFlash draft's, and a Markov head's."""

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Settings, Tensors
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.wording import some
from graph_proposer.families.dflash import files as dflash
from graph_proposer.families.dflash.files import ANCHOR_KEY, ROWS
from graph_proposer.families.dflash.training import check_causality
from graph_proposer.families.family import FileRules

_ARCHITECTURES = ["Qwen3DSparkModel", "Qwen3OmniDSparkModel"]
_OF_DEEPSEEK = "DSparkDraftModel"  # DeepSeek-V4's draft, unless its model_type is Qwen3's
_RANK = "markov_rank"
_MARKOV_HEAD = "markov_head."


def _is_named(head: Config) -> bool:
    return "dspark" in head.written_names.lower()


def _is_evident(head: Config, tensors: Tensors) -> bool:
    """Another variant of DFlash may have a Markov head too, and vLLM then has a class of that variant's own."""
    is_a_variant = dflash.is_named(head) and dflash.ARCHITECTURE not in head.written_names
    return _is_named(head) or (not is_a_variant and any(name.startswith(_MARKOV_HEAD) for name in tensors))


def _from_speculators(head: Config) -> Settings:
    return (
        dflash.from_speculators(head) | Config(head.name, head.raw).pick(_RANK) | {"architectures": _ARCHITECTURES[:1]}
    )


def _check(pair: Pair) -> None:
    head = pair.head
    alias = [_OF_DEEPSEEK] if head.get("model_type") == "qwen3" else []
    # vLLM takes a draft whose class it does not find for DeepSeek's. And its class for DFlash has no Markov head.
    is_mistaken = head.architecture == _OF_DEEPSEEK and head.raw and _OF_DEEPSEEK not in head.written_names
    if (is_mistaken and dflash.has_block_tensors(pair.tensors)) or head.architecture == dflash.ARCHITECTURE:
        head.values |= Config(head.name, head.raw).pick("architectures")
        pair.has_a_class = False
    if not dflash.check_block_class(pair, _ARCHITECTURES + alias):
        return
    _check_type_of_head(pair)
    stored_rank = next((x.shape[-1] for name, x in pair.tensors.items() if "markov_w1" in name and x.shape), None)
    _check_rank(pair, stored_rank)
    guesses = {_RANK: stored_rank} if stored_rank else None
    dflash.check_block_draft(pair, from_anchor=_samples_from_anchor(pair), guesses=guesses)
    check_causality(pair, vllm_reads_the_key=False)


def _check_type_of_head(pair: Pair) -> None:
    """vLLM does not read "markov_head_type", and has only the plain head of two tables."""
    others = [name for name in pair.tensors if name.startswith(_MARKOV_HEAD) and ".markov_w" not in name]
    if others:
        message = f"vLLM has no place for {some(others)}, because it has only the plain Markov head."
        cure = 'No setting cures that. Use a draft that was trained with "markov_head_type": "vanilla".'
        pair.report.add(Finding.LEFT_OVER_TENSORS, message, cure)
        pair.tensors = {name: tensor for name, tensor in pair.tensors.items() if name not in others}


def _check_rank(pair: Pair, stored_rank: int | None) -> None:
    """vLLM needs the rank at the top of the config. A rank of 0 is a DFlash draft, as DeepSeek publishes them."""
    if pair.head.get(_RANK) is not None:
        return
    if (nested := pair.head.section("dflash_config").get(_RANK)) is not None:
        pair.override(Finding.SETTING_MADE_GOOD, f'vLLM ignores "{_RANK}" in dflash_config', _RANK, nested)
    else:
        value = (stored_rank or 0) if pair.is_read else "the rank that it was trained with"
        message = f'The config has no "{_RANK}", and vLLM has no default for it.'
        pair.report.add(Finding.MISSING_SETTING, message, f'Set "{_RANK}" to {value}.')


def _samples_from_anchor(pair: Pair) -> bool:
    """vLLM reads only the top of the config, and takes the anchor's row to draft if that does not say."""
    head = pair.head
    bonus = (head.raw or head.values).get("dspark_bonus_anchor")
    claims = dflash.anchor_claims(pair, None if bonus is None else {'"dspark_bonus_anchor"': not bonus})
    used = bool(head.get(ANCHOR_KEY, True))
    if not claims:  # DeepSeek's own drafts have no such key and work, so this cannot be refused
        pair.report.add(
            Finding.SETTING_BY_DEFAULT,
            f"The config has no {ANCHOR_KEY}, so {ROWS[used]}. With the wrong layout few drafts pass.",
            f'If the draft was trained the other way, set "{ANCHOR_KEY}" to {str(not used).lower()}.',
        )
    elif used not in claims.values():
        pair.override(Finding.SETTING_MADE_GOOD, f"vLLM ignores {' and '.join(claims)}", ANCHOR_KEY, not used)
        return not used
    return used


RULES = FileRules(
    check=_check,
    is_evident=_is_evident,
    is_named=_is_named,
    may_be_a_variant=dflash.may_be_a_variant,
    from_speculators=_from_speculators,
)
