"""One step of the target, as vLLM hands it to a speculator."""

from collections.abc import Mapping
from typing import NamedTuple


class Agreement(NamedTuple):
    """What the data-parallel ranks have agreed for the target's step."""

    num_reqs: int  # of the largest batch
    all_decode: bool


class TargetStep(NamedTuple):
    num_reqs: int
    num_wanted: int  # the drafts that vLLM wants for each request, from 0 to k
    num_drafts: int  # those of them that the head makes. Lookup adds the rest
    has_prefill: bool
    has_media: bool  # embeddings of images or audio. vLLM passes them only to a draft that takes them
    agreement: Agreement | None

    is_dummy: bool  # it holds no real request, and its rows name stale block tables
    has_cache: bool  # False in the dummy steps that vLLM runs without attention
    is_profile: bool  # vLLM measures this dummy step's peak memory

    arguments: Mapping[str, object]  # those of vLLM's `propose`, by name. Only `engine/` looks into them
