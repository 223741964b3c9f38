"""EAGLE-3 heads, in Llama's or Qwen3's style."""

from graph_proposer.families.eagle3.maths import Eagle3, Eagle3Weights
from graph_proposer.engine.draft.module import Family, LoadedDraft, common_fields
from graph_proposer.engine.draft.view import Lender, tensor_of


def _borrow(draft: LoadedDraft, lend: Lender) -> Eagle3Weights:
    model = draft.model
    inner, d2t, has_fc = model.model, model.draft_id_to_target_id, model.model.use_aux_hidden_state
    return Eagle3Weights(
        **common_fields(draft, lend, model.lm_head),
        fc=lend.linear(inner.fc) if has_fc else None,
        d2t=None if d2t is None else tensor_of(d2t),
        hidden_norm=lend.norm(draft.layers[0].hidden_norm),
        norm=lend.norm(inner.norm),
        states_width=inner.fc_input_size if has_fc else model.config.hidden_size,
        norm_before_fc=lend.norm_if_any(inner.input_norm) if has_fc else None,
        fc_norm=[lend.norm(norm) for norm in inner.fc_norm or ()] if has_fc else (),
        norm_before_residual=bool(getattr(model.config, "norm_before_residual", False)),
        norm_output=bool(inner.norm_output),
    )


EAGLE3 = Family(Eagle3, _borrow)
