"""On vLLM's CPU backend, a block draft norms the context's keys of every layer with the first layer's weight.

The draft passes all layers' weights to one call of `rms_norm`, and that backend's kernel reads only the first row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graph_proposer.engine.patches import Patch


def norm_keys_by_layer(draft: Any) -> None:
    model_class = type(getattr(draft, "model", None))
    if getattr(model_class, Patch.CONTEXT_KEY_NORM.attribute, None) is not Patch.CONTEXT_KEY_NORM.get():
        return  # it is no block draft, or it has a norm of its own
    norms = [layer.self_attn.k_norm for layer in draft.model.layers]

    def by_layer(_: Callable[[Tensor], Tensor], keys: Tensor) -> Tensor:  # [layers, num_tokens, kv_heads, dim]
        return torch.stack([norm(rows) for norm, rows in zip(norms, keys, strict=True)])

    Patch.CONTEXT_KEY_NORM.wrap(by_layer, draft.model)
