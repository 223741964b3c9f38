"""Heads whose config does not describe their training, because of what their trainer does with it.

A trainer starts a head's config as a copy of the target's, and saves keys that its own layers never read. vLLM reads
them. Where the config shows which trainer wrote it, we override such a key. Otherwise the head is refused.
"""

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding

_FACTOR = "partial_rotary_factor"
NOT_IN_STOCK = "Stock vLLM drafts otherwise than the draft was trained."
SPECULATORS = "speculators"
Z_LAB = "z-lab's DFlash code"
# SpecForge saves its DFlash drafts with z-lab's code too.
_BY_AUTO_MODEL = {"dflash.DFlashDraftModel": Z_LAB, "dspark.DSparkDraftModel": "SpecForge"}
# None of those trainers has these parts of MiMo's attention. A draft with them is built after its target.
_OF_MIMO = "attention_sink_bias", "attention_value_scale"


def trainer_of(head: Config) -> str | None:
    """Returns the code that defined the head's layers in training, if the config shows it."""
    written = Config(head.name, head.raw or head.values)
    if written.get("speculators_model_type"):
        return SPECULATORS
    if written.get("num_anchors") and written.get("target_layer_ids"):
        return "DeepSpec"
    return _BY_AUTO_MODEL.get(str(written.section("auto_map").get("AutoModel")))


def check_rotation(pair: Pair, *, only_plain_rope: bool = False) -> None:
    """The trainers take Llama's or Qwen3's RoPE from Transformers, which rotates all of each attention head.

    `only_plain_rope` says that the family's trainer may rotate a part under another kind of RoPE.
    """
    head = pair.head
    rope = head.section("rope_parameters") or head.section("rope_scaling")
    factor = rope.get(_FACTOR, head.get(_FACTOR))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if factor is None or factor == 1 or any(map(head.section("dflash_config").get, _OF_MIMO)):
        return
    if rope.get("rope_dim") or kind == "proportional":  # vLLM prefers the first; in the second all trainers heed it
        return

    trainer = trainer_of(head)
    if only_plain_rope and (kind != "default" or "mrope_section" in rope):
        trainer = None
    is_from_flags = _FACTOR in str(pair.hf_overrides) and _FACTOR not in str(head.raw)
    if trainer or is_from_flags:
        # M-RoPE's sections add up to the rotated part. The trainers give each token one position, and need none.
        whole = {key: value for key, value in rope.items() if not key.startswith("mrope_")} | {_FACTOR: 1.0}
        evidence = f'{trainer} ignores "{_FACTOR}": {factor!r} in training'
        if is_from_flags:
            evidence = f'vLLM gives the draft "{_FACTOR}": {factor!r} from the target\'s --hf-overrides'
        pair.report.override(Finding.SETTING_MADE_GOOD, evidence, "rope_parameters", whole, NOT_IN_STOCK)
        return
    pair.report.add(
        Finding.AMBIGUOUS_SETTING,
        f'The config has "{_FACTOR}": {factor!r}, so vLLM rotates only a part of each attention head. Most trainers '
        "copy that key from the target, and rotate the whole head all the same.",
        f'If this one did, remove "{_FACTOR}" and any "mrope_section". Or else set "rope_dim" in rope_parameters to '
        "the number of dimensions that it rotated.",
    )
