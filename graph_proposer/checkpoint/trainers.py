"""Heads whose config does not describe their training, because of what their trainer does with it.

A trainer starts a head's config as a copy of the target's, and saves keys that its own layers never read. vLLM reads
them. Where the config shows which trainer wrote it, we override such a key. Otherwise the head is refused.
"""

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.pair import Pair

EMBEDDING_SCALE = "input_embedding_scale"  # the name that vLLM's DFlash2 has for it

_FACTOR = "partial_rotary_factor"
_NOT_IN_STOCK = "Stock vLLM drafts otherwise than the draft was trained."
_SPECULATORS, _DEEPSPEC, _SPECFORGE, _Z_LAB = "speculators", "DeepSpec", "SpecForge", "z-lab's DFlash code"
# SpecForge saves its DFlash drafts with z-lab's code too.
_BY_AUTO_MODEL = {"dflash.DFlashDraftModel": _Z_LAB, "dspark.DSparkDraftModel": _SPECFORGE}
# None of those trainers has these parts of MiMo's attention. A draft with them is built after its target.
_OF_MIMO = "attention_sink_bias", "attention_value_scale"


def _trainer(head: Config) -> str | None:
    """The code that defined the head's layers in training, if the config shows it."""
    written = Config(head.name, head.raw or head.values)
    if written.get("speculators_model_type"):
        return _SPECULATORS
    if written.get("num_anchors") and written.get("target_layer_ids"):
        return _DEEPSPEC
    return _BY_AUTO_MODEL.get(str(written.section("auto_map").get("AutoModel")))


def check_rotation(pair: Pair) -> None:
    """The trainers take Llama's or Qwen3's RoPE from Transformers, which rotates all of each attention head."""
    head = pair.head
    rope = head.section("rope_parameters") or head.section("rope_scaling")
    factor, kind = rope.get(_FACTOR, head.get(_FACTOR)), rope.get("rope_type", rope.get("type", "default"))
    if factor is None or factor == 1 or any(map(head.section("dflash_config").get, _OF_MIMO)):
        return
    if rope.get("rope_dim") or kind == "proportional":  # vLLM prefers the first; in the second all trainers heed it
        return

    trainer = _trainer(head)
    if pair.report.family == "eagle3" and (kind != "default" or "mrope_section" in rope):
        trainer = None  # for these, speculators rotates a part under some versions of Transformers
    is_from_flags = _FACTOR in str(pair.hf_overrides) and _FACTOR not in str(head.raw)
    if trainer or is_from_flags:
        # M-RoPE's sections add up to the rotated part. The trainers give each token one position, and need none.
        whole = {key: value for key, value in rope.items() if not key.startswith("mrope_")} | {_FACTOR: 1.0}
        evidence = f'{trainer} ignores "{_FACTOR}": {factor!r} in training'
        if is_from_flags:
            evidence = f'vLLM gives the draft "{_FACTOR}": {factor!r} from the target\'s --hf-overrides'
        pair.report.override("ignored_setting", evidence, "rope_parameters", whole, _NOT_IN_STOCK)
        return
    pair.report.fault(
        "ambiguous_setting",
        f'The config has "{_FACTOR}": {factor!r}, so vLLM rotates only a part of each attention head. Most trainers '
        "copy that key from the target, and rotate the whole head all the same.",
        f'If this one did, remove "{_FACTOR}" and any "mrope_section". Or else set "rope_dim" in rope_parameters to '
        "the number of dimensions that it rotated.",
    )


def check_causality(pair: Pair) -> None:
    """In speculators a full layer always sees its whole block, and one key decides for the sliding layers.

    vLLM applies that key to every layer of a DFlash draft, and to none of a DSpark draft.
    """
    head, key = pair.head, "sliding_window_non_causal"
    if _trainer(head) != _SPECULATORS or head.raw.get(key) is None:
        return
    slides = [kind == "sliding_attention" for kind in head.get("layer_types") or ["full_attention"]]
    trained = [is_sliding and not head.raw[key] for is_sliding in slides]
    served = slides if pair.report.family == "dspark" else [not head.raw[key]] * len(slides)
    if served != trained:
        causal = None if any(trained) else False  # given None, vLLM makes just the sliding layers causal
        evidence = f'speculators applies "{key}" to the sliding layers alone, and vLLM does not'
        settings = head.section("dflash_config") | {"causal": causal}
        pair.report.override("ignored_setting", evidence, "dflash_config", settings, _NOT_IN_STOCK)


def check_embedding_scale(pair: Pair, *, has_own_embedding: bool) -> None:
    """A block's embeddings start its residual stream, so their scale changes every draft.

    A draft with no embedding of its own was given the output of the target's module in Transformers. vLLM gives it
    the bare table. speculators, DeepSpec and SpecForge train on the bare table too.
    """
    head, report = pair.head, pair.report
    scale = head.section("dflash_config").get(EMBEDDING_SCALE, head.get(EMBEDDING_SCALE))
    if scale is not None:
        if type(scale) not in (int, float) or not 0 < scale < 1e30:
            raise ValueError(f"The config of {head.name!r} needs a positive {EMBEDDING_SCALE!r}, not {scale!r}.")
        evidence = f'vLLM reads "{EMBEDDING_SCALE}" only for DFlash2'
        cure = "If it was trained on the bare embedding, remove the key."
    elif not has_own_embedding and _trainer(head) in (_Z_LAB, None):
        scale = _scale_in_transformers(pair.target)
        evidence = "The draft borrows an embedding that the target scales, and vLLM leaves the scale out"
        cure = f'If it was trained on the bare embedding, as SpecForge does it, set "{EMBEDDING_SCALE}" to 1.'
    if scale not in (None, 1):
        report.override("ignored_setting", evidence, EMBEDDING_SCALE, scale, f"{_NOT_IN_STOCK} {cure}")


def _scale_in_transformers(target: Config) -> float:
    """Of the embedding module itself. Granite and others scale after it, where no trainer of a draft sees it."""
    model_type = str(target.get("model_type"))
    if "gemma" in model_type:
        return float(target.hidden_size**0.5)
    return float(target.get("scale_emb", 1)) if model_type == "minicpm3" else 1.0
