"""Where vLLM would run a block draft otherwise than its trainer did. Start-up overrides the config."""

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.trainers import NOT_IN_STOCK, SPECULATORS, Z_LAB, trainer_of

EMBEDDING_SCALE = "input_embedding_scale"  # the name that vLLM's DFlash2 has for it


def check_causality(pair: Pair, *, vllm_reads_the_key: bool) -> None:
    """In speculators a full layer always sees its whole block, and one key decides for the sliding layers.

    vLLM applies that key to every layer of a DFlash draft, and to none of a DSpark draft.
    """
    head = pair.head
    key = "sliding_window_non_causal"
    if trainer_of(head) != SPECULATORS or head.raw.get(key) is None:
        return
    slides = [kind == "sliding_attention" for kind in head.get("layer_types") or ["full_attention"]]
    trained = [is_sliding and not head.raw[key] for is_sliding in slides]
    served = [not head.raw[key]] * len(slides) if vllm_reads_the_key else slides
    if served != trained:
        causal = None if any(trained) else False  # given None, vLLM makes just the sliding layers causal
        evidence = f'speculators applies "{key}" to the sliding layers alone, and vLLM does not'
        settings = head.section("dflash_config") | {"causal": causal}
        pair.report.override(Finding.SETTING_MADE_GOOD, evidence, "dflash_config", settings, NOT_IN_STOCK)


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
    elif not has_own_embedding and trainer_of(head) in (Z_LAB, None):
        scale = _scale_in_transformers(pair.target)
        evidence = "The draft borrows an embedding that the target scales, and vLLM leaves the scale out"
        cure = f'If it was trained on the bare embedding, as SpecForge does it, set "{EMBEDDING_SCALE}" to 1.'
    if scale not in (None, 1):
        report.override(Finding.SETTING_MADE_GOOD, evidence, EMBEDDING_SCALE, scale, f"{NOT_IN_STOCK} {cure}")


def _scale_in_transformers(target: Config) -> float:
    """Returns the scale within the embedding module. Others, such as Granite, scale where no trainer sees it."""
    model_type = str(target.get("model_type"))
    if "gemma" in model_type:
        return float(target.hidden_size**0.5)
    return float(target.get("scale_emb", 1)) if model_type == "minicpm3" else 1.0
