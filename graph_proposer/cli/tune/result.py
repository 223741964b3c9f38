"""All that `tune` found, and who won."""

from dataclasses import dataclass
from typing import TypedDict

from graph_proposer.cli.tune.contender import PAYS, Contender
from graph_proposer.cli.tune.timing import FEWEST_TURNS


class Setup(TypedDict):
    target: str
    device: str
    max_num_seqs: int
    temperature: float
    prompts: int
    left_out: int
    prompt_tokens: float


@dataclass(frozen=True)
class Finalist:
    """A contender that had an engine of its own."""

    contender: Contender
    drafter: str
    rounds: list[int]  # by the number of drafts that they accepted, from 0 to the engine's k

    @property
    def acceptance(self) -> list[float]:
        """By position: the share of rounds in which the drafts were right up to there."""
        return [sum(self.rounds[position:]) / max(1, sum(self.rounds)) for position in range(1, len(self.rounds))]


@dataclass(frozen=True)
class Result:
    setup: Setup
    finalists: list[Finalist]  # ours comes first, if there is a head
    notes: list[str]
    largest_k: int  # that was tried
    largest_batch: int  # that the server would run

    @property
    def contenders(self) -> list[Contender]:
        return [finalist.contender for finalist in self.finalists]

    @property
    def num_batches(self) -> int:
        """How many batch sizes all the finalists were timed at. They are compared on those."""
        return min(len(contender.batches) for contender in self.contenders)

    @property
    def winner(self) -> Finalist:
        """The first if none pays."""
        paying = [finalist for finalist in self.finalists if finalist.contender.pays] or self.finalists[:1]
        return max(paying, key=lambda finalist: finalist.contender.overall_merit(self.num_batches))

    def margin(self, contender: Contender) -> float:
        """Returns how far off the contender's speed-ups may be, at worst."""
        return max(batch.margin(contender.best_k(batch)) for batch in contender.batches)

    @property
    def has_spread(self) -> bool:
        return self.contenders[0].batches[0].plain.turns >= FEWEST_TURNS

    @property
    def is_too_noisy(self) -> bool:
        """Whether noise alone could make a contender seem to pay."""
        return not self.has_spread or max(map(self.margin, self.contenders)) > PAYS - 1
