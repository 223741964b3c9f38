"""Our round on data-parallel ranks that cannot draft alone, because the draft's experts are spread over them.

Every rank must issue the same collectives in each step, whether it is idle, prefilling or decoding. So whatever decides
a rank's path comes from what the ranks have already agreed for the target's step, and costs no further exchange.
"""

from dataclasses import dataclass

from torch import Tensor

from graph_proposer.reasons import Fallback
from graph_proposer.round.batch import Batch
from graph_proposer.round.dispatcher import Plan
from graph_proposer.serving.drafters.alone import RoundDrafter
from graph_proposer.serving.route import Demand
from graph_proposer.serving.step import TargetStep


@dataclass(frozen=True)
class LockstepDrafter(RoundDrafter):
    @property
    def leaves_some_steps_to_stock(self) -> bool:
        """Stock's pass over a prompt has collectives that the round has not. If one rank may need it, all take it."""
        return self.dispatcher.round.needs_prefill or self.stock.takes_media

    def demand(self, step: TargetStep) -> Demand:
        assert step.agreement is not None
        needs_stock = None
        if self.leaves_some_steps_to_stock and not step.agreement.all_decode:
            needs_stock = Fallback.MIXED_BATCH
        elif self.leaves_some_steps_to_stock and step.num_drafts == 0:
            needs_stock = Fallback.NO_DRAFTS
        return Demand(step.agreement.num_reqs, step.num_drafts, needs_stock)

    def propose(self, step: TargetStep) -> Tensor:
        if not step.is_dummy:
            return self._run_round(step)
        if step.num_drafts:
            self.dispatcher.propose(*self._prepare(step))
        return self.stock.idle(step)

    def only_decodes(self, step: TargetStep) -> bool:
        assert step.agreement is not None
        return step.num_drafts > 0 and step.agreement.all_decode

    def _prepare(self, step: TargetStep) -> tuple[Batch, Plan]:
        if not step.is_dummy:
            return super()._prepare(step)
        # An idle rank's own rows name stale block tables. Its experts serve the others' tokens beside a made-up one.
        self.stock.idle(step)  # so that a sampler stores nothing
        return self._made_up, self.dispatcher.plan(self._made_up.progress, step.num_drafts, self.demand(step).num_reqs)
