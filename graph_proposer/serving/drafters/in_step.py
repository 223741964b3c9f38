"""Our round on data-parallel ranks that cannot draft alone, because the draft's experts are spread over them.

Every rank must issue the same collectives in each step, whether it is idle, prefilling or decoding. So whatever decides
a rank's path comes from what the ranks have already agreed for the target's step, and costs no further exchange.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from graph_proposer.round.attention.state import Progress
from graph_proposer.round.batch import Batch
from graph_proposer.round.plan import Fallback
from graph_proposer.serving.drafters.alone import GraphDrafter
from graph_proposer.serving.step import Step


@dataclass(frozen=True)
class InStepDrafter(GraphDrafter):
    @property
    def leaves_some_steps_to_stock(self) -> bool:
        """Stock's pass over a prompt has collectives that the round has not. If one rank may need it, all take it."""
        return bool(self.dispatcher.round.needs_prefill or self.stock.speculator.supports_mm_inputs)

    def propose(self, step: Step) -> Tensor:
        agreed, dispatcher = step.dp_sync_state, self.dispatcher
        all_decode = agreed.uniform_token_count is not None
        needs_stock = self.leaves_some_steps_to_stock and not (all_decode and step.num_speculative_tokens != 0)
        if needs_stock and not step.dummy_run:
            dispatcher.counts.fallback(Fallback.NO_DRAFTS if all_decode else Fallback.MIXED_BATCH)
        if self.goes_to_stock(step, agreed.num_reqs, needs_stock=needs_stock):
            return self.stock_drafter.propose(step)
        if not step.dummy_run:
            return self.run_round(step, min_rows=agreed.num_reqs)

        # An idle rank's own rows name stale block tables. It serves the others' tokens beside a made-up one.
        self.stock.speculator.idx_mapping.fill_(-1)  # so that a sampler stores nothing
        dispatcher.propose(self._idle, dispatcher.plan(self._idle.progress, min_rows=agreed.num_reqs))
        return self.unread_drafts(step)

    @cached_property
    def _idle(self) -> Batch:
        """One token with no context, whose slot is in the null block."""
        weights = self.dispatcher.round.head.weights
        zero, none = weights.cos_sin.new_zeros(1, dtype=torch.int32), np.zeros(1, np.int32)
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
            progress=Progress(query_lens=none + 1, context_lens=none, prompt_lens=none, all_decode=True),
        )
