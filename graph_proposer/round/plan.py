"""What a propose will do. The host decides it from the requests' progress, with no wait for the device."""

from enum import Enum
from typing import NamedTuple

from graph_proposer.round.attention.state import AttentionState, Progress


class Fallback(Enum):
    """Why a propose did eager work. The values are metric labels."""

    NO_GRAPHS = "no_graphs"
    OVERSIZE_BATCH = "oversize_batch"
    PREFILL = "prefill"
    CHUNKED_PREFILL = "chunked_prefill"
    MIXED_BATCH = "mixed_batch"
    NO_DRAFTS = "no_drafts"
    MULTIMODAL = "multimodal"


class Plan(NamedTuple):
    state: AttentionState
    ingest: bool  # write the step's keys and values eagerly, at their real size
    steps: int  # how many drafts are wanted, which may be none. A graph may make more
    rows: int  # that the round runs on, padding included
    bucket: int | None  # the graph that runs the round, if one does
    fallback: Fallback | None


def prefill_reason(state: AttentionState, progress: Progress) -> Fallback | None:
    if progress.all_decode:
        return None
    if state is not AttentionState.ChunkedPrefill:
        return Fallback.PREFILL
    return Fallback.MIXED_BATCH if progress.is_mixed else Fallback.CHUNKED_PREFILL
