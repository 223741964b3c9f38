"""Stand-alone drafts, as vLLM's own classes or inside its Transformers backend."""

from graph_proposer.families.draft_model.maths import DraftModel
from graph_proposer.round.weights import HeadWeights
from graph_proposer.engine.draft.module import Family, LoadedDraft, common_fields
from graph_proposer.engine.draft.view import Lender


def _borrow(draft: LoadedDraft, lend: Lender) -> HeadWeights:
    model = draft.model
    common = common_fields(draft, lend, model.lm_head, with_bias=type(model).__name__ == "TransformersForCausalLM")
    return HeadWeights(**common, norm=lend.norm(model.model.norm), states_width=0)


DRAFT_MODEL = Family(DraftModel, _borrow)
