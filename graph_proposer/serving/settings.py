"""What vLLM's configuration says about drafting. It is read once, before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from graph_proposer.reasons import HandOver, NoControls, NoGraphs
from graph_proposer.serving.options import Options


@dataclass(frozen=True, kw_only=True)
class Settings:
    method: str  # vLLM's name for it, without our prefix
    stock_speculator: str  # the name of the class that stock would draft with
    options: Options

    k: int
    head_steps: int  # the most drafts that the head makes for a request
    max_num_reqs: int
    schedule: Sequence[int]  # `schedule[n]` is how many drafts the head makes for a batch of n requests
    can_schedule: bool  # whether vLLM would heed a k by batch size in this set-up

    dtype: torch.dtype
    device_type: str
    backend: str  # the one that was asked for, with "auto" resolved

    hand_over: HandOver | None  # set if the settings alone rule our round out
    no_graphs: NoGraphs | None  # set if a setting turns the draft's graphs off
    drafts_in_lockstep: bool  # whether the data-parallel ranks must run each round together
    no_controls: NoControls | None  # set if stock's graphs must go without control rounds
    shares_arms: bool  # whether stock's draft ties the data-parallel ranks, so all must take a control round together
    can_drop_enforce_eager: bool  # whether it is set on the draft alone, and nothing needs it
    async_scheduling: bool
    steps_in_flight: int  # vLLM starts at most so many steps before it has the output of the first
    has_kv_connector: bool

    def label_of(self, reason: HandOver) -> str:
        return reason.label.format(speculator=self.stock_speculator)
