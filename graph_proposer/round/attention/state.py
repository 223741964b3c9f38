"""What kind of step the target has just run."""

from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class AttentionState(Enum):
    """vllm-ascend's names and values."""

    PrefillNoCache = 0  # whole prompts
    PrefillCacheHit = 1  # the ends of prompts whose starts are in the cache
    DecodeOnly = 2  # one token a request
    ChunkedPrefill = 3  # a prompt that goes on in a later step, or prompts beside decodes
    SpecDecoding = 4  # drafts being verified


class Progress(NamedTuple):
    """What the host knows of each request without asking the device. Arrays are [num_reqs]."""

    query_lens: NDArray[np.int32]
    # Positions before this step's. Exact within a prompt; after it, an upper bound under async scheduling.
    context_lens: NDArray[np.int32]
    prompt_lens: NDArray[np.int32]
    # Every row is a decode, or a single prompt token that runs like one. Shapes cannot tell: a prompt may have k + 1.
    all_decode: bool

    @property
    def is_mixed(self) -> bool:
        return not self.all_decode and bool((self.context_lens >= self.prompt_lens).any())


def classify(progress: Progress) -> AttentionState:
    if progress.all_decode:
        return AttentionState.SpecDecoding if progress.query_lens.max() > 1 else AttentionState.DecodeOnly
    if progress.is_mixed or (progress.context_lens + progress.query_lens < progress.prompt_lens).any():
        return AttentionState.ChunkedPrefill
    return AttentionState.PrefillCacheHit if progress.context_lens.any() else AttentionState.PrefillNoCache
