"""What the speculator asks of whoever drafts."""

from typing import Protocol

from torch import Tensor

from graph_proposer.serving.step import Step


class Drafter(Protocol):
    def propose(self, step: Step) -> Tensor:
        """[num_reqs, k] tokens of the target's vocabulary. It also brings the draft's cache up to date."""
