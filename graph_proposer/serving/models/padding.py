"""A head whose vocabulary is padded past its target's, and which could draft ids that the target lacks."""

from typing import Any

import torch
import torch.nn.functional as F


def hide_padding(draft: Any, vocab_size: int) -> None:
    """Our round and all of stock's samplers cut the output layer where its logits processor says."""
    processor = getattr(draft, "logits_processor", None)
    if processor is None or (width := processor.org_vocab_size) <= vocab_size:
        return
    processor.org_vocab_size = vocab_size
    # The module and the speculator have sized their buffers by the head's own vocabulary.
    processor.register_forward_hook(
        lambda _, inputs, logits: None if logits is None else F.pad(logits, (0, width - vocab_size), value=-torch.inf)
    )
