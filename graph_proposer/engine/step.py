"""Reads what vLLM hands to a speculator with each step and each new request."""

from collections.abc import Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from graph_proposer.serving.settings import Settings
from graph_proposer.serving.step import Agreement, TargetStep
from graph_proposer.serving.stock import NewRequest

_PARAMETERS = list(signature(BaseSpeculator.propose).parameters)[1:]


def by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the arguments of `propose`. A real step passes most of them by position, and a dummy step all by name."""
    return dict(zip(_PARAMETERS, args, strict=False), **kwargs)


def read_step(args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings) -> TargetStep:
    arguments = by_name(args, kwargs)
    input_batch = arguments["input_batch"]
    scheduled = arguments.get("num_speculative_tokens")
    num_wanted = settings.k if scheduled is None else scheduled
    arguments["num_speculative_tokens"] = num_drafts = min(num_wanted, settings.head_steps)
    media = arguments.get("mm_inputs")  # the embeddings, and which tokens they stand for
    agreed = arguments.get("dp_sync_state")
    return TargetStep(
        num_reqs=input_batch.num_reqs,
        num_drafts=num_drafts,
        num_wanted=num_wanted,
        has_prefill=input_batch.has_prefill,
        has_media=media is not None and len(media[0]) > 0,
        agreement=agreed and Agreement(agreed.num_reqs, all_decode=agreed.uniform_token_count is not None),
        is_dummy=arguments.get("dummy_run", False),
        has_cache=not arguments.get("skip_attn_for_dummy_run", False),
        is_profile=arguments.get("is_profile", False),
        arguments=arguments,
    )


def arguments_of(step: TargetStep) -> Mapping[str, Any]:
    return step.arguments


def verified_drafts(input_batch: Any) -> NDArray[np.bool_]:
    """Returns [num_reqs]: whether the step verified any drafts of that request."""
    if input_batch.num_draft_tokens_per_req is None:
        return np.zeros(input_batch.num_reqs, np.bool_)
    return np.asarray(input_batch.num_draft_tokens_per_req[: input_batch.num_reqs] > 0)


def read_new_request(slot: int, request: Any, max_length: int) -> NewRequest:
    extra_args = (request.sampling_params and request.sampling_params.extra_args) or {}
    return NewRequest(
        id=request.req_id,
        slot=slot,
        is_resumed=len(request.prefill_token_ids) > request.prompt_len,
        prompt_length=request.prompt_len,
        max_length=max_length,
        history_scope=extra_args.get("history_scope"),
        find_placeholders=partial(_placeholders, request),
    )


def _placeholders(request: Any) -> NDArray[np.int8]:
    is_placeholder = np.zeros(len(request.prefill_token_ids), np.int8)
    if request.prompt_is_token_ids is not None:
        is_placeholder[: len(request.prompt_is_token_ids)] = np.logical_not(request.prompt_is_token_ids)
    elif request.prompt_embeds is not None:
        is_placeholder[: len(request.prompt_embeds)] = 1
    for feature in request.mm_features or ():
        place = feature.mm_position
        is_placeholder[place.offset : place.offset + place.length] = 1
    return is_placeholder
