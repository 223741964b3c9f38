"""The settings that `tune` chooses from, and an estimate of each from a single engine's drafts and timings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graph_proposer.cli.tune.contender import AS_GOOD, Contender, Fairness, Speculative
from graph_proposer.cli.tune.timing import BatchCosts
from graph_proposer.cli.tune.traffic import Traffic
from graph_proposer.engine.commands.cost import Cost
from graph_proposer.engine.commands.variant import Variant
from graph_proposer.serving.options import Options

USUAL_HEAD_STEPS = 6
MATCHES = 8, 6, 4, 3, 2, 1


@dataclass(frozen=True)
class Space:
    """An option that the operator has set keeps its value. So `history` is on only if they ask for it."""

    options: dict[str, object]  # the operator's, but for the two that a Variant sets
    k: int  # the largest
    head_steps: Sequence[int]  # ascending
    matches: Sequence[int]
    may_do_without_lookup: bool

    @staticmethod
    def of(given: Mapping[str, object], k: int | None, *, usual_k: int, trained_k: int | None, modules: int) -> "Space":
        """`given` and `k` are the operator's. `trained_k` is that of a block draft, and `modules` of an MTP head."""
        options = Options.parse(given)
        lookup = str(given.get("lookup")).strip().lower()
        matches = MATCHES if lookup in ("true", "none", "null") else [options.lookup] if options.lookup else []
        # Each module of an MTP head of several keeps a cache, and vLLM can mend those only if the head makes all k.
        may_exceed_head = bool(matches) and modules == 1
        fixed_steps = options.head_steps or trained_k
        if may_exceed_head:
            k = k or max(usual_k, fixed_steps or 1)
            most_steps = min(k, fixed_steps or USUAL_HEAD_STEPS)
        else:
            k = most_steps = k or fixed_steps or max(modules, USUAL_HEAD_STEPS - USUAL_HEAD_STEPS % modules)
        return Space(
            options.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"lookup", "head_steps"}),
            k,
            head_steps=range(1, most_steps + 1) if may_exceed_head and not fixed_steps else [most_steps],
            matches=matches,
            may_do_without_lookup=not options.lookup,
        )

    @property
    def head_alone(self) -> Variant:
        return Variant(self.head_steps[-1], shortest_match=None)

    @property
    def variants(self) -> list[Variant]:
        """The head alone comes first."""
        return [self.head_alone, *(Variant(steps, match) for steps in self.head_steps for match in self.matches)]

    @property
    def widest(self) -> Variant:
        """The variant whose engine can draft as every other would."""
        return self.variants[-1]

    def options_of(self, variant: Variant) -> dict[str, object]:
        if variant.shortest_match is None:
            return self.options
        return self.options | {"lookup": variant.shortest_match, "head_steps": variant.head_steps}


def estimates(space: Space, widest: Contender, traffic: Mapping[Variant, list[Traffic]]) -> dict[Variant, Contender]:
    """`widest` has the timings of the engine that recorded the drafts. All get the head alone for their yardstick."""

    def estimate(variant: Variant, fairness: Fairness) -> Contender:
        return replace(
            widest,
            speculative=widest.speculative | {"speculator_options": space.options_of(variant)},
            traffic=traffic[variant],
            batches=[_costs_of(variant, batch, space.head_steps[-1]) for batch in widest.batches],
            fairness=fairness,
        )

    head = estimate(space.head_alone, widest.fairness)
    due = {
        (batch.size, kind.name): max(head.gain(batch, k, kind) for k in batch.rounds)
        for batch in head.batches
        for kind in head.kinds
    }
    return {variant: estimate(variant, replace(widest.fairness, due=due)) for variant in space.variants}


def best_variant(space: Space, estimated: Mapping[Variant, Contender]) -> Variant:
    """Lookup is used only if it gains more than a little, or the operator asks for it."""
    merits = {variant: contender.overall_merit() for variant, contender in estimated.items()}
    head_alone = merits.pop(space.head_alone)
    if not merits or (space.may_do_without_lookup and head_alone >= AS_GOOD * max(merits.values())):
        return space.head_alone
    return max(merits, key=lambda variant: merits[variant])


def finalist(estimate: Contender) -> Speculative:
    """Returns the --speculative-config of an engine that can confirm the estimate, even one of no gain."""
    first = estimate.batches[0]
    least_bad = max(filter(None, first.rounds), key=lambda k: estimate.gain(first, k))
    k = max(map(estimate.best_k, estimate.batches)) or least_bad
    # The estimate is too low for the later modules of an MTP head, so only a real run can rule them out.
    return estimate.with_k(k if estimate.modules == 1 else max(first.rounds))


def _costs_of(variant: Variant, batch: BatchCosts, most_steps: int) -> BatchCosts:
    """Returns what the batch would cost with the variant's fewer steps of the head.

    A step's cost comes from the first and the last, since some of stock's graphs run every step once two are wanted.
    """
    drafts_ms = {k: timing.cost.draft_ms for k, timing in batch.rounds.items()}
    step_ms = max(0, drafts_ms[most_steps] - drafts_ms[1]) / max(1, most_steps - 1)
    rounds = {0: batch.rounds[0]}
    for k, timing in batch.rounds.items():
        if k and (variant.shortest_match or k <= most_steps):
            saved_ms = step_ms * (most_steps - min(k, variant.head_steps))
            draft_ms = max(0, drafts_ms[max(k, most_steps)] - saved_ms)
            rounds[k] = replace(timing, cost=Cost(timing.cost.target_ms, draft_ms))
    return replace(batch, rounds=rounds)
