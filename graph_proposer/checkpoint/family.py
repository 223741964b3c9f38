"""Which methods a checkpoint can be the draft of."""

import re

from graph_proposer.checkpoint import mtp
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.draft_model import LAYER_KINDS
from graph_proposer.checkpoint.layout import holds
from graph_proposer.checkpoint.weights import Stored


def evident_families(head: Config, tensors: dict[str, Stored]) -> list[str]:
    """Empty where the files prove nothing. A whole model with an MTP head is of two."""
    if block := block_family(head):
        return [block]
    has_eagle3_names = any(name == "d2t" or "midlayer." in name or "layers.0.hidden_norm" in name for name in tensors)
    if has_eagle3_names or (likely_family(head) == "eagle3" and not holds(tensors, "model.embed_tokens")):
        return ["eagle3"]
    if holds(tensors, "fc"):
        return ["eagle"]
    if holds(tensors, "model.fc"):  # an EAGLE head of either kind, saved with its module's prefix
        return []
    has_mtp = any(mtp.is_head_tensor(head, name) for name in tensors)
    is_whole = any(holds(tensors, f"{model}.embed_tokens") for model in ("model", "model.language_model"))
    return ["draft_model"] * is_whole + ["mtp"] * has_mtp


def block_family(head: Config) -> str | None:
    """ "dflash" or "dspark", if the config as it was written says so. Each has variants, which share its method."""
    written = f"{head.raw.get('speculators_model_type')} {head.raw.get('architectures')}".lower()
    if "dspark" in written:
        return "dspark"
    return "dflash" if any(name in written for name in ("dflash", "dspine", "lilicorr", "xpress")) else None


def is_swapped(target: Config, head: Config) -> bool:
    """Whether what was given as the target is plainly a draft."""
    if _is_named_as_a_draft(target):
        return True
    # The original EAGLE heads pass for a Llama of one layer.
    return (
        target.get("num_hidden_layers") == 1 and head.get("num_hidden_layers") != 1 and not _is_named_as_a_draft(head)
    )


def _is_named_as_a_draft(config: Config) -> bool:
    written = Config(config.name, config.values, config.raw or config.values)
    is_eagle = re.search(r"Eagle(3|\w*ForCausalLM)", str(written.raw.get("architectures")))
    return bool(is_eagle or block_family(written) or "speculators_model_type" in written.raw)


def may_be_mtp(head: Config) -> bool:
    """Some families publish the head apart, as a small model with no MTP in its tensors' names."""
    return head.architecture not in LAYER_KINDS and likely_family(head) != "eagle3"


def likely_family(head: Config) -> str:
    """By the config as it was written: vLLM renames the architecture after the method that it was given."""
    architecture = str(head.raw.get("architectures") or head.architecture)
    if "Eagle3" in architecture or head.raw.keys() & {"draft_vocab_size", "speculators_model_type"}:
        return "eagle3"
    return "eagle" if "Eagle" in architecture or head.get("num_hidden_layers") == 1 else "draft_model"
