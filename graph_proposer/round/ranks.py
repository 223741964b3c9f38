"""The processes that draft together, and the few things that they do as one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

Scope = Callable[[], AbstractContextManager[object]]


class FailedElsewhere(Exception):
    """Another rank failed, and this one has taken part in the vote that said so."""

    def __str__(self) -> str:
        return "a fault on another rank"


@dataclass(frozen=True)
class RankGroup:
    """The defaults are those of a rank that is alone. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    sum: Callable[[Tensor], Tensor] = lambda x: x  # an all-reduce on the device, so a graph can hold it
    any: Callable[[bool], bool] = lambda vote: vote  # a vote among the hosts
    # Within this scope, a collective raises FailedElsewhere if another rank has failed and gone on to a vote.
    in_lockstep: Scope = nullcontext
    # `sum` without its copy of the input. Only a graph that records the device's stream can hold this one.
    sum_in_place: Callable[[Tensor], Tensor] | None = None

    def best(self, score: Tensor, token: Tensor) -> Tensor:
        """Returns the best of the tokens [num_reqs, 1] that the ranks offer, by their scores. No logits are sent."""
        offer = torch.stack([score.float(), token.float()], -1)  # float32 holds ids up to 2 ** 24
        mine = torch.arange(self.size, device=score.device)[:, None] == self.rank
        offers = self.sum(torch.where(mine, offer, 0))  # [num_reqs, ranks, 2]
        return offers[..., 1].gather(1, offers[..., 0].argmax(1, keepdim=True)).long()

    def agreed(self, fault: str | None) -> str | None:
        """Returns a fault on every rank if any rank has one, and otherwise None."""
        return (fault or str(FailedElsewhere())) if self.any(fault is not None) else None


ALONE = RankGroup()
