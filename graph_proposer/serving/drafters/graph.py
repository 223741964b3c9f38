"""Our round: turns vLLM's step into a batch, and hands that to the dispatcher."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from graph_proposer.dispatcher import Dispatcher
from graph_proposer.plan import Fallback
from graph_proposer.serving.cache import DraftCache
from graph_proposer.serving.drafters.base import Drafter
from graph_proposer.serving.drafters.stock import Stock
from graph_proposer.serving.platforms.base import Platform
from graph_proposer.serving.sampling import Sampling
from graph_proposer.serving.step import Step


@dataclass(frozen=True)
class GraphDrafter(Drafter):
    dispatcher: Dispatcher
    cache: DraftCache
    stock: Stock
    platform: Platform
    sampling: Sampling | None

    @property
    def stock_needs_graphs(self) -> bool:
        return self.platform.stock_stands_by

    def propose(self, step: Step) -> Tensor:
        if step.dummy_run:  # its rows name stale block tables
            return self.unread_drafts(step)
        if step.has_embeddings:  # the round embeds only token ids
            self.dispatcher.counts.fallback(Fallback.MULTIMODAL)
            return self.stock.run(step)
        return self.run_round(step)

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
