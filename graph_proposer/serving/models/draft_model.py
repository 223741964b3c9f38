"""Stand-alone drafts, as vLLM's own classes or inside its Transformers backend."""

from graph_proposer.draft.draft_model import DraftModel
from graph_proposer.draft.weights import HeadWeights
from graph_proposer.serving.models.family import Family, LoadedDraft, common_fields
from graph_proposer.serving.models.lender import Lender


def _borrow(draft: LoadedDraft, lend: Lender) -> HeadWeights:
    model = draft.model
    common = common_fields(draft, lend, model.lm_head, with_bias=type(model).__name__ == "TransformersForCausalLM")
    return HeadWeights(**common, norm=lend.norm(model.model.norm), states_width=0)


DRAFT_MODEL = Family(DraftModel, _borrow)
