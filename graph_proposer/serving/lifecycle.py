"""The states that a draft goes through, and what moves it between them. The work of each move is a Builder's.

Unloaded -> Loaded -> Bound -> Drafting          a new cache or a moved weight goes back to Loaded
any of them -> HandedOver                        for good
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from graph_proposer.round.ranks import Scope

if TYPE_CHECKING:  # so that the transitions can be tested without vLLM
    from graph_proposer.serving.drafters.base import Drafter
    from graph_proposer.serving.drafters.alone import GraphDrafter
    from graph_proposer.engine.stock import StockDrafter
    from graph_proposer.serving.heads import Heads
    from graph_proposer.serving.step import Step
    from graph_proposer.selfcheck.schedule import Trials


@dataclass(frozen=True)
class Unloaded:
    """Before the weights load, and after shutdown."""


@dataclass(frozen=True)
class Loaded:
    """The weights are borrowed. There is no cache yet, or the last one is gone."""

    heads: Heads


@dataclass(frozen=True)
class Bound:
    """The round reads the cache and has passed its check. It runs eagerly."""

    heads: Heads
    drafter: GraphDrafter
    trials: Trials  # what the check chose, which a capture goes on from
    was_released: bool = False  # it has had graphs, and has probably slept since


@dataclass(frozen=True)
class Drafting:
    """vLLM has asked for graphs, and has those that the settings allow and that passed."""

    heads: Heads
    drafter: GraphDrafter
    trials: Trials
    backend: str


@dataclass(frozen=True)
class HandedOver:
    reason: str


State = Unloaded | Loaded | Bound | Drafting | HandedOver


class Builder(Protocol):
    def load(self) -> Loaded | HandedOver: ...

    def profile(self, state: Loaded) -> None:
        """Shows vLLM's memory profile what the round will need beyond stock's pass."""

    def bind(self, state: Loaded, *, has_served: bool) -> Bound | HandedOver: ...

    def stock_needs_graphs(self, state: Bound | Drafting) -> bool:
        """Whether any step may go to stock, with the graphs that we have or, before the capture, plan to have."""

    def capture(self, state: Bound) -> Drafting | HandedOver: ...

    def release(self, state: Drafting) -> Bound:
        """Drops the graphs, and keeps what the check of the eager round has chosen."""

    def retire(self, state: Drafting) -> Drafting | HandedOver:
        """Audits have retired the last graph."""

    def audit_anew(self, state: Drafting) -> None:
        """The weights have new values, which no check has seen."""


class Lifecycle:
    def __init__(self, builder: Builder, stock: StockDrafter, syncing: Scope = nullcontext) -> None:
        """`syncing` tells a watchdog that waiting for the device is meant."""
        self._builder, self._stock, self._syncing = builder, stock, syncing
        self.state: State = Unloaded()
        self._weights_changed: Callable[[], bool] = bool
        self._wants_graphs = False  # vLLM asks once for each cache, and a later set-up has to remember that
        self._has_served = False

    def load(self, weights_changed: Callable[[], bool]) -> None:
        self._weights_changed, self.state = weights_changed, self._builder.load()

    def forget_cache(self) -> None:
        """A new one follows. The graphs point into the old one, and any view of it would keep all of it allocated."""
        self._wants_graphs = False
        self._stock.forget_graphs()
        self._unbind()

    def release_graphs(self) -> None:
        """vllm-ascend drops all graphs for a deep sleep, and captures again as it wakes."""
        self._wants_graphs = False
        self._stock.forget_graphs()
        if isinstance(self.state, Drafting):
            self.state = self._builder.release(self.state)

    def capture(self) -> None:
        self.release_graphs()
        self._catch_up()
        # Stock goes first if it needs graphs too. We can do with fewer when memory or streams run out, and it cannot.
        if isinstance(self.state, Bound) and not self._builder.stock_needs_graphs(self.state):
            self._wants_graphs = True
            self._catch_up()
            if isinstance(self.state, Drafting) and not self._builder.stock_needs_graphs(self.state):
                return
            self.release_graphs()  # we got fewer graphs than we planned, so we start over and let stock go first
        self._stock.capture()
        self._wants_graphs = True
        self._catch_up()

    def prepare(self, step: Step) -> Drafter:
        """Returns who answers this step, once it has caught up with any new weights or cache.

        vLLM allocates the cache after its last set-up call, so the first binding may happen here too.
        """
        if step.skip_attn_for_dummy_run:  # there may be no cache, and stock's pass bounds what our ingestion needs
            if step.is_profile and isinstance(self.state, Loaded):
                self._builder.profile(self.state)
            return self._stock
        self._has_served |= not step.dummy_run
        was_ours = not isinstance(self.state, HandedOver)
        self._catch_up()
        if was_ours and self._wants_graphs and isinstance(self.state, HandedOver):
            self._stock.take_over()
        return self.state.drafter if isinstance(self.state, Bound | Drafting) else self._stock

    def shut_down(self) -> None:
        self.state = Unloaded()

    def _catch_up(self) -> None:
        # Not as the weights load: that may take many calls, and after a sleep the cache may not be back yet.
        has_new_weights = self._weights_changed()
        if has_new_weights and isinstance(self.state, Loaded | Bound | Drafting):
            with self._syncing():
                if not self.state.heads.follow_weights():
                    self.state = Unloaded()  # frees the old copies and graphs first
                    self.state = self._builder.load()
                elif isinstance(self.state, Drafting):
                    self._builder.audit_anew(self.state)
        if isinstance(self.state, Bound | Drafting) and self.state.drafter.cache.has_moved():
            self._unbind()
        if isinstance(self.state, Loaded):
            with self._syncing():
                self.state = self._builder.bind(self.state, has_served=self._has_served)
        if isinstance(self.state, Bound) and self._wants_graphs:
            with self._syncing():
                self.state = self._builder.capture(self.state)
        if isinstance(self.state, Drafting) and self.state.trials.retired and not self.state.drafter.dispatcher.buckets:
            self.state = self._builder.retire(self.state)

    def _unbind(self) -> None:
        if isinstance(self.state, Bound | Drafting):
            self.state = Loaded(self.state.heads)
