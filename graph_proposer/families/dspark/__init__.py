"""DSpark drafts with Qwen3's layers. Each is a DFlash draft with a Markov head."""

import torch
from torch import Tensor

from graph_proposer.families import dflash
from graph_proposer.families.dflash.round import BlockRound
from graph_proposer.families.dspark.files import RULES
from graph_proposer.families.dspark.maths import DSpark, DSparkWeights
from graph_proposer.families.family import Architecture, Family
from graph_proposer.families.view import ModuleView
from graph_proposer.selfcheck.block import BlockComparison


def borrow(module: ModuleView) -> DSparkWeights:
    return DSparkWeights(
        **vars(dflash.borrow(module)),
        markov_w1=module.tensor("model.markov_head.markov_w1.weight"),
        markov_w2=module.logits_addend("model.markov_head.markov_w2"),
    )


def _logits_with_bias(module: ModuleView, picked_from: Tensor) -> Tensor:
    """`picked_from` holds a state and the previous token's Markov embedding, side by side."""
    hidden_size = module.integer("config.hidden_size")
    states = picked_from[:, :hidden_size].contiguous()
    previous = picked_from[:, hidden_size:].contiguous()
    logits = module.call("compute_draft_logits", states) + module.call("markov_bias", previous)
    if not module.has("draft_id_to_target_id"):
        return logits
    d2t = module.tensor("draft_id_to_target_id")
    whole = logits.new_full((len(logits), module.integer("target_vocab_size")), -torch.inf)
    return whole.index_copy_(1, torch.arange(len(d2t), device=d2t.device) + d2t, logits)


_ARCHITECTURE = Architecture(
    DSpark,
    borrow,
    round=BlockRound,
    unsharded=["model.markov_head"],
    comparison=BlockComparison,
    logits=_logits_with_bias,
)

_CLASSES = "Qwen3DSparkForCausalLM", "AscendQwen3DSparkForCausalLM"

FAMILY = Family(architectures=dict.fromkeys(_CLASSES, _ARCHITECTURE), files=RULES)
