"""A block draft's embedding at the scale of its training, which the check at start-up has put in its config."""

from typing import Any

from graph_proposer.engine.patches import Patch
from graph_proposer.families.dflash.training import EMBEDDING_SCALE


def missing_scale(draft: Any) -> float | None:
    """Returns the factor that the output of the draft's `embed_tokens` still needs, if any."""
    # In vLLM's Transformers backend, a target's embedding applies the target's scale by itself.
    applied = getattr(draft.model.embed_tokens, "scalar_embed_scale", 1.0)
    factor = float((getattr(draft.config, EMBEDDING_SCALE, None) or 1.0) / applied)
    return None if factor == 1 else factor


def scale_embedding(draft: Any) -> None:
    """Scales it for stock's drafting and the self-check. The layer stays as it is, since the target may share it."""
    if factor := missing_scale(draft):
        Patch.BLOCK_EMBEDDING.wrap(lambda embed, input_ids: embed(input_ids) * factor, draft.model)
