"""A length for each request's drafts, on vLLM's CPU backend.

A CPU pays for every draft that it verifies, and vLLM's adaptive verification does not run there. But its scheduler asks
the worker for the drafts after every step, and verifies as many as it is given. Lookup says how many are worth that.
"""

from collections.abc import Callable
from typing import Any

from graph_proposer.engine.patches import Patch
from graph_proposer.serving.lookup.drafter import Lookup


def shorten_drafts(runner: Any, lookup: Lookup) -> None:
    slot_of = runner.req_states.req_id_to_index

    def take_shortened(take: Callable[[], Any]) -> Any:
        drafts = take()
        if drafts is not None and lookup.search.num_to_verify is not None:
            lengths = lookup.search.num_to_verify.tolist()
            for request_id, tokens in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
                del tokens[lengths[slot_of[request_id]] :]
        return drafts

    Patch.TAKE_DRAFTS.wrap(take_shortened, runner)
