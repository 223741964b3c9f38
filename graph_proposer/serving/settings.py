"""What vLLM's configuration says about drafting. It is read once, before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from graph_proposer.reasons import HandOver, NoGraphs
from graph_proposer.serving.options import Options


@dataclass(frozen=True, kw_only=True)
class Settings:
    method: str  # vLLM's name for it, without our prefix
    stock_speculator: str  # the name of the class that stock would draft with
    options: Options

    k: int
    max_num_reqs: int
    schedule: Sequence[int]  # `schedule[n]` is how many drafts a batch of n requests wants
    can_schedule: bool  # whether vLLM would heed a k by batch size in this set-up

    dtype: torch.dtype
    device_type: str
    backend: str  # the one that was asked for, with "auto" resolved

    hand_over: HandOver | None  # set if the settings alone rule our round out
    no_graphs: NoGraphs | None  # set if a setting turns the draft's graphs off
    drafts_in_lockstep: bool  # whether the data-parallel ranks must run each round together
    async_scheduling: bool
    has_kv_connector: bool

    def label_of(self, reason: HandOver) -> str:
        return reason.label.format(speculator=self.stock_speculator)
