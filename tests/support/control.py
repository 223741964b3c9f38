"""A server in numbers, for the product's own control rounds to run on: a stock draft, its graphs and its traffic."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from graph_proposer.round.counts import Counts
from graph_proposer.serving.control.rounds import ControlRounds
from graph_proposer.serving.options import Options
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import StepRequests

K = 3
EXAMPLE_HEAD = 0.355  # the chance that each next draft is accepted. It makes for 0.52 accepted drafts a row


class Traffic:
    """The rows of a round share their luck, each slot has some of its own, and the mix drifts and jumps."""

    def __init__(self, seed, batch, chance=EXAMPLE_HEAD):
        self.rng, self.batch, self._chance, self._time = np.random.default_rng(seed), batch, chance, 0
        self._of_slots = self.rng.normal(0, 0.05, batch)

    def draw(self, rounds):
        """Returns the accepted drafts [rounds, batch] of a sound draft."""
        time = self._time + np.arange(rounds)[:, None]
        self._time += rounds
        drift = 0.06 * np.sin(time / 90) + 0.05 * (-1) ** (time // 700)
        chance = self._chance + drift + self._of_slots + self.rng.normal(0, 0.03, (rounds, 1))
        return np.minimum(self.rng.geometric(1 - chance.clip(0.01, 0.99)) - 1, K)

    def lose(self, accepted, part):
        """Returns what a graph gets that loses that part of the acceptance length, by spoiling some rows."""
        usual = sum(self._chance**position for position in range(1, K + 1))
        return accepted * (self.rng.random(accepted.shape) >= part * (1 + usual) / usual)


class Graphs:
    were_captured = last_round_had_graph = True
    is_bypassed = False

    @contextmanager
    def bypassed(self):
        self.is_bypassed = True
        yield
        self.is_bypassed = False

    def sum_over_ranks(self, values, across_data_parallel):
        return values


class Server:
    """One rank. Its rows change order in every step."""

    def __init__(self, traffic, *, loss=0.0, options=None, **settings):
        self.traffic, self.loss, self.graphs, self.counts = traffic, loss, Graphs(), Counts()
        defaults = {"head_steps": K, "max_num_reqs": traffic.batch, "steps_in_flight": 2, "no_controls": None}
        settings = SimpleNamespace(
            options=Options.parse(options), **defaults | {"drafts_in_lockstep": False} | settings
        )
        stock = SimpleNamespace(device=torch.device("cpu"), graphs=self.graphs, requests_of=lambda step: step.arguments)
        self.control = ControlRounds(settings, stock, self.counts, is_first_rank=True)
        self.changes = 0
        self.was_eager = []  # by round
        self.accepted = []  # by round, and in that by slot
        self._pending = np.full(traffic.batch, -1)  # what the target will accept of each slot's drafts

    def run_round(self, slots=None, *, is_dummy=False, look_up=lambda slots: None):
        traffic = self.traffic
        slots = traffic.rng.permutation(traffic.batch) if slots is None else np.array(slots)
        pending = self._pending[slots]
        num_sampled = torch.from_numpy(pending.clip(0) + 1).int()
        requests = StepRequests(None, slots, num_sampled, None, pending >= 0, temperature=None, max_lengths=None)
        flags = {"has_prefill": False, "has_media": False, "has_cache": True, "is_profile": False}
        step = TargetStep(len(slots), K, K, agreement=None, is_dummy=is_dummy, arguments=requests, **flags)
        with self.control.start_round(step, self.changes):
            self.was_eager.append(self.graphs.is_bypassed)
        (accepted,) = traffic.draw(1)
        self.accepted.append(accepted if self.was_eager[-1] else traffic.lose(accepted, self.loss))
        if not is_dummy:
            self._pending[slots] = self.accepted[-1][slots]
        self.control.finish_round(step, look_up(slots))

    def run(self, rounds, **how):
        for _ in range(rounds):
            self.run_round(**how)
        return self

    def rounds_to_a_verdict(self, limit):
        """Returns one more than the limit if there is none by then."""
        before = self.counts.of("audits")
        for rounds in range(1, limit + 1):
            self.run_round()
            if rounds % 8 == 0 and self.counts.of("audits") != before:
                return rounds
        return limit + 1
