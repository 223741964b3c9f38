"""A head whose vocabulary is padded past its target's, and which could draft ids that the target lacks."""

from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.engine.patches import Patch


def hide_padding(draft: Any, vocab_size: int) -> None:
    """Our round and all of stock's samplers cut the output layer where its logits processor says."""
    processor = getattr(draft, "logits_processor", None)
    if processor is None or (width := processor.org_vocab_size) <= vocab_size:
        return
    Patch.VOCAB_SIZE.set(vocab_size, processor)

    def pad(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logits: Tensor | None) -> Tensor | None:
        call = signature(type(processor).forward).bind(processor, *args, **kwargs).arguments
        if logits is None:
            return None
        if not call.get("skip_gather"):  # the module and the speculator have sized their buffers by the head's width
            return F.pad(logits, (0, width - vocab_size), value=-torch.inf)
        # One rank's shard is not cut, so it keeps its width, and the padding within it is masked.
        logits[..., max(0, vocab_size - call["lm_head"].shard_indices.org_vocab_start_index) :] = -torch.inf
        return logits

    processor.register_forward_hook(pad, with_kwargs=True)
