"""From what was measured to tokens a second, and to the k for each batch size."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TypedDict

from graph_proposer.engine.commands.cost import Cost

PAYS = 1.05  # a smaller gain may be noise, and the draft also takes memory from the cache
AS_GOOD = 0.98  # of the best k's speed. The smallest such k wins, since it suffers least when acceptance falls


class Setup(TypedDict):
    target: str
    device: str
    drafter: str
    max_num_seqs: int
    temperature: float
    prompts: int
    left_out: int
    prompt_tokens: float
    rounds: int


@dataclass(frozen=True)
class BatchCosts:
    size: int
    prompt: Cost  # of one request
    plain_ms: float  # a step with no speculation
    rounds: list[Cost]  # by k, from 0


@dataclass(frozen=True)
class Result:
    setup: Setup
    speculative: dict[str, object]  # as it was given
    acceptance: list[float]  # by position: the share of rounds in which the drafts were right up to there
    answer_tokens: float
    batches: list[BatchCosts]
    notes: list[str]
    modules: int = 1  # of an MTP head. vLLM takes a larger k only if it is a multiple of that
    is_block: bool = False  # a block's rows see each other, so a shorter block would not draft as measured

    def length(self, k: int) -> float:
        """Returns the tokens that a request gets from a round."""
        return 1 + sum(self.acceptance[:k])

    def speed(self, batch: BatchCosts, k: int | None) -> float:
        """Returns the tokens a second of a server that always has that many requests. None is no speculation."""
        if k is None:
            prompt_ms = batch.prompt.target_ms
            token_ms = batch.plain_ms
        else:
            prompt_ms = batch.prompt.ms
            # A round does all that a plain step does, so only noise can make it look faster.
            token_ms = max(batch.rounds[k].ms, batch.plain_ms) / self.length(k)
        milliseconds = batch.size * prompt_ms + (self.answer_tokens - 1) * token_ms  # the prompt's step gives one
        return 1e3 * batch.size * self.answer_tokens / milliseconds

    def gain(self, batch: BatchCosts, k: int) -> float:
        return self.speed(batch, k) / self.speed(batch, None)

    def best_k(self, batch: BatchCosts) -> int:
        gains = [self.gain(batch, k) for k in range(len(batch.rounds))]
        if max(gains) < PAYS:
            return 0
        return next(k for k, gain in enumerate(gains) if gain >= max(PAYS, AS_GOOD * max(gains)))

    @property
    def schedule(self) -> list[list[int]]:
        """Rows of [first batch size, last, k]. A size takes the k of the measured size that is nearest by ratio."""
        sizes = [batch.size for batch in self.batches]
        ends = [*(math.isqrt(size * larger) for size, larger in pairwise(sizes)), self.setup["max_num_seqs"]]
        ranges: list[list[int]] = []
        for batch, last in zip(self.batches, ends, strict=True):
            if ranges and ranges[-1][2] == self.best_k(batch):
                ranges[-1][1] = last
            else:
                ranges.append([ranges[-1][1] + 1 if ranges else 1, last, self.best_k(batch)])
        return ranges

    @property
    def speculative_config(self) -> dict[str, object] | None:
        """None if speculation pays at no batch size."""
        if not (k := max(k for *_, k in self.schedule)):
            return None
        if self.is_block:
            k = len(self.acceptance)
        elif k > self.modules:
            k += -k % self.modules
        return self.speculative | {"num_speculative_tokens": k, "num_speculative_tokens_per_batch_size": self.schedule}
