"""Stand-alone drafts: small language models with the target's vocabulary."""

from graph_proposer.families.draft_model.files import RULES
from graph_proposer.families.draft_model.maths import DraftModel
from graph_proposer.families.family import Architecture, Family
from graph_proposer.families.view import ModuleView
from graph_proposer.round.weights import HeadWeights


def borrow(module: ModuleView) -> HeadWeights:
    return HeadWeights(**module.common_weights(), norm=module.norm("model.norm"), states_width=0)


# The first is vLLM's own class. The others are Transformers' classes, which vLLM runs inside a wrapper.
_CLASSES = "Qwen3ForCausalLM", "LlamaModel", "Qwen2Model", "Qwen3Model"

FAMILY = Family(architectures=dict.fromkeys(_CLASSES, Architecture(DraftModel, borrow)), files=RULES)
