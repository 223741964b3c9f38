"""Our round on a rank that drafts without the other data-parallel ranks."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from graph_proposer.reasons import Fallback
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.serving.route import Demand
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import DraftCache, Sampler, StockDraft


@dataclass(frozen=True)
class RoundDrafter:
    dispatcher: Dispatcher
    cache: DraftCache
    stock: StockDraft
    sampler: Sampler | None

    @property
    def leaves_some_steps_to_stock(self) -> bool:
        """Whether `demand` may ever say that a step needs stock. The round embeds only token ids, and no images."""
        return self.stock.takes_media

    def demand(self, step: TargetStep) -> Demand:
        if step.is_dummy:
            return Demand(step.num_reqs, num_drafts=0)
        return Demand(step.num_reqs, step.num_drafts, Fallback.MULTIMODAL if step.has_media else None)

    def propose(self, step: TargetStep) -> Tensor:
        return self.stock.idle(step) if step.is_dummy else self._run_round(step)

    def _run_round(self, step: TargetStep, min_rows: int = 0) -> Tensor:
        dispatcher = self.dispatcher
        if self.sampler:
            self.sampler.take_requests(step)
        batch = self.cache.batch(step, with_states=dispatcher.round.head.weights.states_width > 0)
        plan = dispatcher.plan(batch.progress, step.num_drafts, min_rows)
        # Stock ingests through vLLM's attention layers, which call the KV connector themselves.
        stock_ingests = plan.ingest and dispatcher.round.needs_prefill
        with nullcontext() if stock_ingests else self.cache.connector_hooks(step):
            return dispatcher.propose(batch, plan, prefill=partial(self.stock.ingest, step))
