"""Our round: turns vLLM's step into a batch, and hands that to the dispatcher."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.plan import Fallback
from graph_proposer.engine.cache import DraftCache
from graph_proposer.serving.drafters.base import Drafter
from graph_proposer.engine.stock import Stock, StockDrafter
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.route import Demand, route
from graph_proposer.serving.route import Drafter as Who
from graph_proposer.engine.draft.sampling import Sampling
from graph_proposer.serving.step import Step


@dataclass(frozen=True)
class GraphDrafter(Drafter):
    dispatcher: Dispatcher
    cache: DraftCache
    stock_drafter: StockDrafter
    platform: Platform
    sampling: Sampling | None

    @property
    def stock(self) -> Stock:
        return self.stock_drafter.stock

    @property
    def leaves_some_steps_to_stock(self) -> bool:
        """Whatever their size: the round embeds only token ids, so a step with an image is stock's."""
        return bool(self.stock.speculator.supports_mm_inputs)

    def propose(self, step: Step) -> Tensor:
        if step.dummy_run:  # its rows name stale block tables
            return self.unread_drafts(step)
        if step.has_embeddings:
            self.dispatcher.counts.fallback(Fallback.MULTIMODAL)
        if self.goes_to_stock(step, step.input_batch.num_reqs, needs_stock=step.has_embeddings):
            return self.stock_drafter.propose(step)
        return self.run_round(step)

    def goes_to_stock(self, step: Step, num_reqs: int, *, needs_stock: bool) -> bool:
        wanted = self.dispatcher.round.k if step.num_speculative_tokens is None else step.num_speculative_tokens
        demand = Demand(num_reqs, wanted, needs_stock)
        return route(demand, self.dispatcher.buckets_for(wanted), self.stock_drafter.buckets) is Who.STOCK

    def run_round(self, step: Step, min_rows: int = 0) -> Tensor:
        dispatcher, inputs, attentions = self.dispatcher, step.input_batch, self.cache.attentions
        if self.sampling:
            self.sampling.take_requests(step)
        contexts = self.platform.host_context_lens(inputs)
        batch = step.batch(self.cache, contexts, with_states=dispatcher.round.head.weights.states_width > 0)
        plan = dispatcher.plan(batch.progress, step.num_speculative_tokens, min_rows)
        # Stock ingests through vLLM's attention layers, which call the KV connector themselves.
        stock_ingests = plan.ingest and dispatcher.round.needs_prefill
        with nullcontext() if stock_ingests else self.platform.connector_hooks(attentions, step.attn_metadata):
            return dispatcher.propose(batch, plan, prefill=partial(self.stock.ingest, step))

    def unread_drafts(self, step: Step) -> Tensor:
        drafts: Tensor = self.stock.speculator.draft_tokens[: step.input_batch.num_reqs]
        return drafts
