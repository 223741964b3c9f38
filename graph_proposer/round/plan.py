"""What a call to `propose` will do. The host decides it from the requests' progress, with no wait for the device."""

from typing import NamedTuple

from graph_proposer.reasons import Fallback
from graph_proposer.round.attention.state import AttentionState, Progress


class Plan(NamedTuple):
    state: AttentionState
    ingest: bool  # whether to write the batch's keys and values eagerly, at their real size
    steps: int  # how many drafts are wanted, which may be none. A graph may make more
    rows: int  # how many rows the round runs on, padding included
    bucket: int | None  # the graph that runs the round, if one does
    fallback: Fallback | None  # why some of the work is eager


def prefill_reason(state: AttentionState, progress: Progress) -> Fallback | None:
    if progress.all_decode:
        return None
    if state is not AttentionState.ChunkedPrefill:
        return Fallback.PREFILL
    return Fallback.MIXED_BATCH if progress.is_mixed else Fallback.CHUNKED_PREFILL
