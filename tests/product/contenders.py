"""`tune`'s contenders and results from set figures, with no engine."""

from graph_proposer.cli.tune.contender import Contender, Fairness
from graph_proposer.cli.tune.result import Finalist, Result
from graph_proposer.cli.tune.timing import BatchCosts, Timing
from graph_proposer.cli.tune.traffic import MIX, Traffic
from graph_proposer.engine.commands.cost import Cost

SETUP = {"target": "T", "device": "cpu", "temperature": 0, "prompts": 8, "prompt_tokens": 0}


def traffic(lengths, kinds=None):
    """`lengths` is the mix's tokens a round by k, and `kinds` has those of each kind."""
    return [Traffic(name, 4, 0.5, 0, 100, each) for name, each in {MIX: lengths, **(kinds or {})}.items()]


def contender(lengths, round_ms, *, method="graph_eagle3", kinds=None, due=None, max_loss=0.03, noise=0, **more):
    """`round_ms` has a round's time by batch size and k. A step with no speculation takes as long as k = 0."""

    def timing(ms):
        return Timing.of([Cost(ms * (1 + noise * turn)) for turn in range(-2, 3)])

    batches = [
        BatchCosts(size, Cost(0), timing(by_k[0]), dict(enumerate(map(timing, by_k))))
        for size, by_k in round_ms.items()
    ]
    speculative = {"method": method} | more.pop("speculative", {})
    return Contender(speculative, traffic(lengths, kinds), batches, Fairness(max_loss, due or {}), **more)


def result_of(*contenders, largest_batch=1):
    finalists = [Finalist(each, "eager", rounds=[300, 300]) for each in contenders]
    return Result(SETUP, finalists, [], largest_k=31, largest_batch=largest_batch)
