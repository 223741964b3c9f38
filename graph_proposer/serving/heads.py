"""The draft's maths over its borrowed weights, on whichever of the platform's kernels the self-check is trying."""

from graph_proposer.round.head import Head
from graph_proposer.round.weights import HeadWeights
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.stock import DraftModule


class Heads:
    """It keeps one head at a time, since each may hold a packed copy of the weights."""

    def __init__(self, module: DraftModule, platform: Platform) -> None:
        self.module = module
        self.sampler = module.sampler()
        self.kernels = platform.kernels()
        self._ranks = platform.ranks
        self._built: dict[int, Head[HeadWeights]] = {}
        self._addresses = module.addresses()

    def on(self, kernels: int) -> Head[HeadWeights]:
        """Returns the head on that entry of `self.kernels`."""
        if kernels not in self._built:
            self._built.clear()
            operators = list(self.kernels.values())[kernels]()
            operators.picks_greedily = self.sampler is None
            architecture = self.module.architecture
            head = architecture.head(architecture.borrow(self.module.view(operators.derived)), operators, self._ranks)
            head.sampler = self.sampler.sample if self.sampler else None
            self._built[kernels] = head
        return self._built[kernels]

    def have_moved(self) -> bool:
        """Whether a weight has a new address on any rank. The graphs then read the wrong memory."""
        return self._ranks.any(self.module.addresses() != self._addresses)

    def refresh(self) -> None:
        """Computes every copy of a weight again, in place, so that the graphs see the new values."""
        for head in self._built.values():
            head.operators.derived.refresh()
