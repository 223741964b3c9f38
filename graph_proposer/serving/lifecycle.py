"""Moves a draft between its states. `setup.py` does the work of each move.

Unloaded -> Loaded -> Bound -> Drafting     A new cache or a moved weight goes back to Loaded.
any of them -> HandedOver                   Nothing leads back from there.
"""

from graph_proposer.serving.setup import Setup
from graph_proposer.serving.states import Bound, Drafting, HandedOver, Loaded, State, Unloaded
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import StockDraft


class Lifecycle:
    def __init__(self, setup: Setup, stock: StockDraft) -> None:
        self._setup = setup
        self._stock = stock
        self.state: State = Unloaded()
        self.changes = 0  # how often new weights have come, or vLLM has asked for new graphs
        self._wants_graphs = False  # vLLM asks once for each cache, and a later set-up has to remember that
        self._has_served = False

    def load(self) -> None:
        self.state = Unloaded()  # frees any old copies and graphs first
        self.state = self._setup.load()

    def forget_cache(self) -> None:
        """A new cache follows. The graphs point into the old one, and any view of it would keep it allocated."""
        self._wants_graphs = False
        self._stock.graphs.forget()
        self._unbind()

    def release_graphs(self) -> None:
        """vllm-ascend drops all graphs for a deep sleep, and captures again as it wakes."""
        self._wants_graphs = False
        self._stock.graphs.forget()
        if isinstance(self.state, Drafting):
            self.state = self._setup.release(self.state)

    def capture(self) -> None:
        """If stock needs graphs too, it captures first. We can do with fewer when memory runs out, and it cannot."""
        self.changes += 1
        self.release_graphs()
        self._catch_up()
        if isinstance(self.state, Bound) and not self._setup.stock_needs_graphs(self.state):
            self._capture_ours()
            if isinstance(self.state, Drafting) and not self._setup.stock_needs_graphs(self.state):
                return
            self.release_graphs()  # we got fewer graphs than we planned, so we start over and let stock go first
        self._stock.graphs.capture()
        self._capture_ours()

    def prepare(self, step: TargetStep) -> Bound | Drafting | None:
        """Catches up with any new weights or cache. Returns the state if our round can run, and otherwise None.

        vLLM allocates the cache after its last set-up call, so the round may first meet the cache here.
        """
        if not step.has_cache:
            if step.is_profile and isinstance(self.state, Loaded):
                self._setup.profile(self.state)
            return None
        self._has_served |= not step.is_dummy
        was_ours = not isinstance(self.state, HandedOver)
        self._catch_up()
        if was_ours and self._wants_graphs and isinstance(self.state, HandedOver):
            self._setup.note_late_hand_over()
        return self.state if isinstance(self.state, Bound | Drafting) else None

    def shut_down(self) -> None:
        self.state = Unloaded()

    def _capture_ours(self) -> None:
        self._wants_graphs = True
        self._catch_up()

    def _catch_up(self) -> None:
        if isinstance(self.state, Bound | Drafting) and self._setup.live_check.has_failed:
            self.state = self._setup.retire_round(self.state)
        # This waits for a step, because an update may take many calls, and after a sleep the cache may not be back yet.
        if self._stock.take_weight_change():
            self.changes += 1
            with self._stock.syncing():
                self._follow_weights()
        if isinstance(self.state, Bound | Drafting) and self.state.drafter.cache.has_moved():
            self._unbind()
        if isinstance(self.state, Loaded):
            with self._stock.syncing():
                self.state = self._setup.bind(self.state, has_served=self._has_served)
        if isinstance(self.state, Bound) and self._wants_graphs:
            with self._stock.syncing():
                self.state = self._setup.capture(self.state)
        if isinstance(self.state, Drafting) and self.state.bound.retired and not self.state.drafter.dispatcher.buckets:
            self.state = self._setup.without_graphs_left(self.state)

    def _follow_weights(self) -> None:
        if isinstance(self.state, Loaded | Bound | Drafting) and not self._setup.follow_weights(self.state):
            self.load()

    def _unbind(self) -> None:
        if isinstance(self.state, Bound | Drafting):
            self.state = Loaded(self.state.heads)
