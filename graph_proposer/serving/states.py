"""The states that a draft goes through. `lifecycle.py` moves it between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graph_proposer.selfcheck.fallback_order import Parts, StepDown
from graph_proposer.selfcheck.schedule import SelfCheck
from graph_proposer.serving.drafters.alone import RoundDrafter
from graph_proposer.serving.heads import Heads

SelfCheckResult = Literal["passed", "stepped_down", "failed", "not_run"]


@dataclass(frozen=True)
class Unloaded:
    """The weights have not loaded yet, or the engine has shut down."""


@dataclass(frozen=True)
class Loaded:
    """The weights are borrowed. There is no cache yet, or the last one is gone."""

    heads: Heads


@dataclass(frozen=True)
class Bound:
    """The round reads the cache and has passed its check. It runs eagerly."""

    heads: Heads
    drafter: RoundDrafter
    self_check: SelfCheck
    parts: Parts  # the kernels and the reader that passed
    step_downs: Sequence[StepDown]
    retired: set[int]  # the buckets that failed an audit. Their probes would pass again, so they are not captured
    was_released: bool = False  # whether it has had graphs, which a deep sleep has probably dropped


@dataclass(frozen=True)
class Drafting:
    """vLLM has asked for graphs, and has those that the settings allow and that passed their check."""

    bound: Bound  # what it goes back to if the graphs are dropped
    drafter: RoundDrafter
    backend: str
    step_downs: Sequence[StepDown]  # those of the eager round, and those of this capture

    @property
    def heads(self) -> Heads:
        return self.bound.heads


@dataclass(frozen=True)
class HandedOver:
    """Stock drafts, for the rest of the engine's life."""

    reason: str  # a label from reasons.py
    self_check: SelfCheckResult


State = Unloaded | Loaded | Bound | Drafting | HandedOver
