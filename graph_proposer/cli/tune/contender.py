"""One way to speculate: its tokens a second, its k for each batch size, and its --speculative-config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import geometric_mean

import numpy as np

from graph_proposer.cli.tune.timing import BatchCosts
from graph_proposer.cli.tune.traffic import Traffic
from graph_proposer.engine.commands.cost import Cost

PAYS = 1.05  # a smaller gain may be noise, and the draft also takes memory from the cache
AS_GOOD = 0.98  # of the best k's merit. The smallest such k wins, since it suffers least when acceptance falls
PENALTY = 10  # each percent that a kind loses beyond the limit counts as this many on the mix

Speculative = dict[str, object]


@dataclass(frozen=True)
class Fairness:
    """Keeps a gain on the mix from being bought with a loss on one kind of traffic."""

    max_loss: float
    # By batch size and kind: the speed-up that the head alone gives that kind, at the k that suits it best.
    due: Mapping[tuple[int, str], float] = field(default_factory=dict)


@dataclass(frozen=True)
class Contender:
    speculative: Speculative  # but for k and its schedule
    traffic: list[Traffic]  # the mix, and then each kind
    batches: list[BatchCosts]
    fairness: Fairness
    block: int = 0  # the length of a block draft. Its rows see each other, so a shorter one would not draft as measured
    modules: int = 1  # of an MTP head. vLLM takes a larger k only if it is a multiple of that

    @property
    def method(self) -> str:
        return str(self.speculative["method"])

    @property
    def mix(self) -> Traffic:
        return self.traffic[0]

    @property
    def kinds(self) -> list[Traffic]:
        return self.traffic[1:]

    def round_cost(self, batch: BatchCosts, k: int, traffic: Traffic) -> Cost:
        """The rounds were timed with all k drafts verified. One that verifies fewer costs the target less."""
        target_times = [timing.cost.target_ms for timing in batch.rounds.values()]
        target_ms = np.interp(traffic.verified[k] if traffic.verified else k, list(batch.rounds), target_times)
        return Cost(float(target_ms), batch.rounds[k].cost.draft_ms)

    def speed(self, batch: BatchCosts, k: int | None, traffic: Traffic | None = None) -> float:
        """Returns the tokens a second of a server that always has that many requests. None is no speculation."""
        traffic = traffic or self.mix
        if k is None:
            prompt_token_ms = batch.prompt_token.target_ms
            token_ms = batch.plain.cost.ms
        else:
            prompt_token_ms = batch.prompt_token.ms
            # A round does all that a plain step does, so only noise can make it look faster.
            token_ms = max(self.round_cost(batch, k, traffic).ms, batch.plain.cost.ms) / traffic.lengths[k]
        prompts_ms = batch.size * traffic.prompt_tokens * prompt_token_ms
        answers_ms = (traffic.answer_tokens - 1) * token_ms  # the prompt's step gives one token
        return 1e3 * batch.size * traffic.answer_tokens / (prompts_ms + answers_ms)

    def gain(self, batch: BatchCosts, k: int, traffic: Traffic | None = None) -> float:
        return self.speed(batch, k, traffic) / self.speed(batch, None, traffic)

    def merit(self, batch: BatchCosts, k: int) -> float:
        """Returns the gain on the mix, less a penalty if a kind loses more than the limit and the noise allow."""
        kept = [self.gain(batch, k, kind) / self.fairness.due.get((batch.size, kind.name), 1) for kind in self.kinds]
        allowed = self.fairness.max_loss + min(batch.margin(k), PAYS - 1)
        return self.gain(batch, k) * min([1.0, *(share + allowed for share in kept)]) ** PENALTY

    def best_k(self, batch: BatchCosts) -> int:
        merits = {k: self.merit(batch, k) for k in batch.rounds if k == 0 or self.gain(batch, k) >= PAYS}
        return min(k for k, merit in merits.items() if merit >= AS_GOOD * max(merits.values()))

    @property
    def pays(self) -> bool:
        return any(map(self.best_k, self.batches))

    def overall_gain(self, num_batches: int | None = None, traffic: Traffic | None = None) -> float:
        """Returns the mean over the first batch sizes, each at its best k."""
        return geometric_mean(self.gain(batch, self.best_k(batch), traffic) for batch in self.batches[:num_batches])

    def overall_merit(self, num_batches: int | None = None) -> float:
        return geometric_mean(self.merit(batch, self.best_k(batch)) for batch in self.batches[:num_batches])

    @property
    def schedule(self) -> list[list[int]]:
        """Rows of [first batch size, last, k]. Each row ends at a size that was timed, and has that size's k.

        So a size between two that were timed gets the k of the larger, which is the cautious one.
        """
        rows: list[list[int]] = []
        for batch in self.batches:
            k = self.best_k(batch)
            if rows and rows[-1][2] == k:
                rows[-1][1] = batch.size
            else:
                rows.append([rows[-1][1] + 1 if rows else 1, batch.size, k])
        return rows

    def with_k(self, k: int) -> Speculative:
        """Returns the --speculative-config with the smallest `num_speculative_tokens` that can serve that k."""
        k = max(k, self.block)
        if k > self.modules:
            k += -k % self.modules
        config = self.speculative | {"num_speculative_tokens": k}
        options = config.pop("speculator_options", None)
        if isinstance(options, dict):
            options = {name: value for name, value in options.items() if name != "head_steps" or value < k}
        return config | ({"speculator_options": options} if options else {})

    @property
    def speculative_config(self) -> Speculative | None:
        """None if speculation pays at no batch size."""
        if not self.pays:
            return None
        ks = {k for _, _, k in self.schedule}
        config = self.with_k(max(ks))
        # Adaptive verification shortens the drafts by itself as the batch grows.
        if ks == {config["num_speculative_tokens"]} or config.get("enable_adaptive_verification"):
            return config
        return config | {"num_speculative_tokens_per_batch_size": self.schedule}
