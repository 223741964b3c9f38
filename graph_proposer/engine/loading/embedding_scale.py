"""A block draft's embedding at the scale of its training, which checkpoint/trainers.py has put in its config."""

from typing import Any

from torch import Tensor

from graph_proposer.checkpoint.trainers import EMBEDDING_SCALE


def missing_scale(draft: Any) -> float | None:
    """The factor that the output of the draft's `embed_tokens` still needs, if any."""
    # In vLLM's Transformers backend, a target's embedding applies the target's scale by itself.
    applied = getattr(draft.model.embed_tokens, "scalar_embed_scale", 1.0)
    factor = float((getattr(draft.config, EMBEDDING_SCALE, None) or 1.0) / applied)
    return None if factor == 1 else factor


def scale_embedding(draft: Any) -> None:
    """For stock's drafting and the self-check. The layer stays as it is, since the target may share it."""
    if factor := missing_scale(draft):
        embed = draft.model.embed_input_ids

        def scaled(input_ids: Tensor) -> Tensor:
            embeddings: Tensor = embed(input_ids)
            return embeddings * factor

        draft.model.embed_input_ids = scaled
