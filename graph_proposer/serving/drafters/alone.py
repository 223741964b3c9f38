"""Our round on a rank that drafts without the other data-parallel ranks."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from graph_proposer.reasons import Fallback
from graph_proposer.round.attention.state import Progress
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.dispatcher import Dispatcher, Plan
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
        if not step.is_dummy:
            return self._run_round(step)
        unread = self.stock.idle(step)
        if self.stock.confidences():
            self._replay_for_timing(step)
        return unread

    def only_decodes(self, step: TargetStep) -> bool:
        """Whether the step wants drafts and holds no prompt. The round then writes nothing until it ends."""
        return step.num_drafts > 0 and not step.has_prefill

    def rehearse(self, step: TargetStep) -> tuple[Batch, RoundOutputs]:
        """Runs the round on a step that only decodes, without its write and without its calls to a KV connector."""
        batch, plan = self._prepare(step)
        return batch, self.dispatcher.rehearse(batch, plan)

    def _prepare(self, step: TargetStep) -> tuple[Batch, Plan]:
        if self.sampler:
            self.sampler.take_requests(step)
        batch = self.cache.batch(step, with_states=self.dispatcher.round.head.weights.states_width > 0)
        return batch, self.dispatcher.plan(batch.progress, step.num_drafts, self.demand(step).num_reqs)

    def _run_round(self, step: TargetStep) -> Tensor:
        dispatcher = self.dispatcher
        batch, plan = self._prepare(step)
        # Stock ingests through vLLM's attention layers, which call the KV connector themselves.
        stock_ingests = plan.ingest and dispatcher.round.needs_prefill
        with nullcontext() if stock_ingests else self.cache.connector_hooks(step):
            return dispatcher.propose(batch, plan, prefill=partial(self.stock.ingest, step))

    def _replay_for_timing(self, step: TargetStep) -> None:
        """Adaptive verification weighs each draft against the cost of a whole step, which vLLM times on dummy steps."""
        dispatcher = self.dispatcher
        plan = dispatcher.plan(self._made_up.progress, step.num_drafts, step.num_reqs)
        if plan.bucket is not None:
            dispatcher.replay(dispatcher.round.fill(self._made_up, plan.rows), plan.bucket)

    @cached_property
    def _made_up(self) -> Batch:
        """One token with no context, whose slot is in the null block."""
        weights = self.dispatcher.round.head.weights
        zero = weights.cos_sin.new_zeros(1, dtype=torch.int32)
        zero_on_host = np.zeros(1, np.int32)
        return Batch(
            states=[weights.cos_sin.new_ones(1, weights.states_width)] if weights.states_width else [],
            token_ids=zero,
            positions=zero.long(),
            slots=zero.long(),
            query_starts=zero,
            query_ends=zero + 1,
            seq_lens=zero + 1,
            num_rejected=zero,
            next_tokens=zero.long(),
            block_table=zero.new_zeros(1, self.cache.max_blocks),
            progress=Progress(zero_on_host + 1, context_lens=zero_on_host, prompt_lens=zero_on_host, all_decode=True),
        )
