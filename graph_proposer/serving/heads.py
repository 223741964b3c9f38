"""The draft's maths over its borrowed weights, on whichever of the platform's kernels the self-check is trying."""

from collections.abc import Callable
from itertools import chain

from vllm.logger import init_logger

from graph_proposer.round.head import Head
from graph_proposer.round.operators.portable import Operators
from graph_proposer.round.weights import HeadWeights
from graph_proposer.round.ranks import RankGroup
from graph_proposer.engine.draft.module import LoadedDraft
from graph_proposer.engine.draft.view import Lender
from graph_proposer.serving.platform import Platform
from graph_proposer.engine.draft.sampling import Sampling

logger = init_logger("vllm.graph_proposer")


class Heads:
    """It keeps one head at a time, since each may hold a packed copy of the weights."""

    def __init__(self, draft: LoadedDraft, platform: Platform, ranks: RankGroup, sampling: Sampling | None) -> None:
        self.draft, self.sampling, self._platform, self._ranks = draft, sampling, platform, ranks
        self.kernels: dict[str, Callable[[], Operators]] = platform.kernels()
        self._built: dict[int, Head[HeadWeights]] = {}
        self._addresses = self._current_addresses()

    def on(self, kernels: int) -> Head[HeadWeights]:
        if kernels not in self._built:
            self._built.clear()
            operators, draft = list(self.kernels.values())[kernels](), self.draft
            lender = Lender(draft.like, self._platform, operators.derived, self._ranks)
            weights, shortlist = draft.family.borrow(draft, lender), self._platform.speculator.shortlist
            head = draft.family.head(
                shortlist.shorten(weights, lender) if shortlist else weights, operators, self._ranks
            )
            head.sampler = self.sampling.sample if self.sampling else None
            self._built[kernels] = head
        return self._built[kernels]

    def follow_weights(self) -> bool:
        """Refreshes every copy in place, so the graphs stay. False if a weight has moved, and they cannot."""
        if self._ranks.any(self._current_addresses() != self._addresses):
            logger.info("graph-proposer sets the draft up again, because a reload has moved its weights.")
            return False
        self.refresh()
        return True

    def refresh(self) -> None:
        for head in self._built.values():
            head.operators.derived.refresh()

    def _current_addresses(self) -> list[int]:
        """Of all the module's tensors, since a graph also reads those of a layer that it calls whole."""
        return [tensor.data_ptr() for tensor in chain(self.draft.model.parameters(), self.draft.model.buffers())]
