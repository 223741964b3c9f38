"""From single answers to the tokens that a round gives each kind of traffic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from graph_proposer.engine.commands.variant import Runs

MIX = "the mix"


class Load(NamedTuple):
    """What one prompt of the sample stands for."""

    kind: str
    answers: float  # in the whole files
    prompt_tokens: float  # that the server computes for each of those answers


Workload = Sequence[Load]
Counts = Sequence[Sequence[float]]  # [answer, k]


@dataclass(frozen=True)
class Traffic:
    """The mean answer of one kind, or of the mix."""

    name: str
    prompts: int  # in the sample
    share: float  # of all answers
    prompt_tokens: float
    answer_tokens: float
    lengths: list[float]  # by k, from 0: the tokens that a request gets from a round
    verified: Sequence[float] = ()  # by k, from 0: the drafts that a round verifies of a request. If empty, all k

    def scaled_to(self, estimate: "Traffic", k: int) -> "Traffic":
        """This traffic's last length is that of a real run at `k`. Returns it with one for each k, after `estimate`."""
        real, estimated = self.lengths[-1] - 1, estimate.lengths[k] - 1
        parts = [(length - 1) / estimated if estimated else 1 for length in estimate.lengths[1 : k + 1]]
        return replace(self, lengths=[1, *(1 + real * part for part in parts)], verified=estimate.verified)


def replay(runs: Sequence[int], k: int) -> Iterator[int]:
    """Yields how many drafts each round of an answer accepts, on a server that verifies `k` of them.

    `runs[i]` is how many of the drafts that were made after the answer's token i are the tokens that follow it.
    """
    position = 0
    while position < len(runs):
        accepted = min(runs[position], k)
        yield accepted
        position += accepted + 1


def rounds_if_cut(rounds: Sequence[int], k: int) -> float:
    """`rounds` counts an answer's rounds by the drafts that they accepted. Returns how many it would take at `k`."""
    tokens = sum(count * (accepted + 1) for accepted, count in enumerate(rounds))
    tokens_at_k = sum(count * (min(accepted, k) + 1) for accepted, count in enumerate(rounds))
    return sum(rounds) * tokens / max(1, tokens_at_k)


def by_kind(workload: Workload, tokens: Sequence[int], rounds: Counts, drafts: Counts | None = None) -> list[Traffic]:
    """Returns the mix, and then each kind if there are several. `drafts` are those that the rounds verified."""

    def traffic(name: str, members: Sequence[int]) -> Traffic:
        weights = [workload[member].answers for member in members]
        answer_tokens = fmean([tokens[member] for member in members], weights)

        def mean_by_k(counts: Counts) -> list[float]:
            return [fmean(of_k, weights) for of_k in zip(*(counts[member] for member in members), strict=True)]

        mean_rounds = mean_by_k(rounds)
        mean_drafts = mean_by_k(drafts) if drafts else []
        return Traffic(
            name,
            prompts=len(members),
            share=sum(weights) / sum(load.answers for load in workload),
            prompt_tokens=fmean([workload[member].prompt_tokens for member in members], weights),
            answer_tokens=answer_tokens,
            # The prompt's step gives the first token.
            lengths=[max(1, (answer_tokens - 1) / count) if count else 1 for count in mean_rounds],
            verified=[total / mean_rounds[k] if total else k for k, total in enumerate(mean_drafts)],
        )

    kinds: dict[str, list[int]] = {}
    for member, load in enumerate(workload):
        kinds.setdefault(load.kind, []).append(member)
    mix = traffic(MIX, range(len(workload)))
    return [mix, *(traffic(kind, members) for kind, members in kinds.items())] if len(kinds) > 1 else [mix]


def replayed(workload: Workload, answers: Sequence[Runs], largest_k: int) -> list[Traffic]:
    """As `by_kind`, for each k up to the largest."""
    rounds, drafts = [], []
    for right, verified in answers:
        by_k = [[min(verified[start], k) for start in _starts_of_rounds(right, k)] for k in range(largest_k + 1)]
        rounds.append(list(map(len, by_k)))
        drafts.append(list(map(sum, by_k)))
    return by_kind(workload, [len(answer.right) + 1 for answer in answers], rounds, drafts)


def _starts_of_rounds(runs: Sequence[int], k: int) -> list[int]:
    return list(accumulate((accepted + 1 for accepted in replay(runs, k)), initial=0))[:-1]
