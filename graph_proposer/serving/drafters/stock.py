"""vLLM's own speculator, with its own graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from graph_proposer.ranks import RankGroup
from graph_proposer.serving.drafters.base import Drafter
from graph_proposer.serving.frontend.options import Options
from graph_proposer.serving.platforms.base import Platform
from graph_proposer.serving.status import Status
from graph_proposer.serving.step import Step


class Stock(NamedTuple):
    """The speculator as vLLM knows it: the owner of the draft's module and cache. The methods are stock's, not ours."""

    speculator: Any
    propose: Callable[..., Tensor]
    capture: Callable[[], None]

    def run(self, step: Step) -> Tensor:
        return self.propose(**step._asdict())

    def ingest(self, step: Step) -> None:
        """Only writes the draft's cache."""
        self.run(step._replace(num_speculative_tokens=0))


class StockDrafter(Drafter):
    def __init__(self, stock: Stock, options: Options, platform: Platform, ranks: RankGroup, status: Status) -> None:
        self.stock, self._overflow = stock, status.overflow

    def capture(self) -> None:
        self.stock.capture()

    def propose(self, step: Step) -> Tensor:
        drafts, inputs = self.stock.run(step), step.input_batch
        states = getattr(self.stock.speculator, "hidden_states", None)  # its first rows are what the last step took
        if states is not None and inputs.has_prefill and step.num_speculative_tokens:
            self._overflow.look_at(states[: inputs.num_reqs])
        return drafts
