"""Which engines `tune` starts, and in which order."""

import argparse
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, mean

from graph_proposer.cli.tune import search, trial
from graph_proposer.cli.tune.contender import Contender, Fairness, Speculative
from graph_proposer.cli.tune.prompts import Sample
from graph_proposer.cli.tune.render import render
from graph_proposer.cli.tune.result import Finalist, Result, Setup
from graph_proposer.cli.tune.search import Space
from graph_proposer.cli.tune.traffic import by_kind, replay, replayed, rounds_if_cut
from graph_proposer.engine.commands.server import Server
from graph_proposer.engine.commands.variant import Variant
from graph_proposer.errors import cause
from graph_proposer.families import PREFIX


class Contest:
    def __init__(self, args: argparse.Namespace, server: Server, sample: Sample) -> None:
        self._args = args
        self._server = server
        self._sample = sample
        self._sizes = _batch_sizes(args.batch, server)
        self._prompts, self._workload, self._notes = render(args, server, sample)
        self._fairness = Fairness(args.max_loss / 100)
        self._device = ""

    def run(self, space: Space | None, suffix: Speculative) -> Result:
        """`space` is None if there is no head. `suffix` is the --speculative-config of that rival."""
        if space is None:
            return self._result([self._try_suffix(suffix)])
        estimates = self._search(space)
        finalists = [self._confirm(estimates[search.best_variant(space, estimates)])]
        if self._args.no_rivals:
            return self._result(finalists)

        head = estimates[space.head_alone]
        stock = {name: value for name, value in head.speculative.items() if name != "speculator_options"}
        stock["method"] = head.method.removeprefix(PREFIX)
        rivals = {
            stock["method"]: partial(self._confirm, replace(head, speculative=stock)),
            suffix["method"]: partial(self._try_suffix, suffix),
        }
        for method, try_it in rivals.items():
            try:
                finalists.append(try_it())
            except Exception as error:  # what has been measured is not to be lost, whatever stock raises
                self._notes.append(f"Stock's {method} is not in the comparison. {cause(error)}")
        return self._result(finalists)

    def _search(self, space: Space) -> dict[Variant, Contender]:
        """Records what every variant would draft after each token of the answers, and replays that at each k."""
        server = self._server
        found = self._trial(server.speculative, space.variants)
        traffic = {
            variant: replayed(self._workload, [answer.runs[index] for answer in found.answers], space.k)
            for index, variant in enumerate(space.variants)
        }
        widest = Contender(
            server.speculative,
            traffic[space.widest],
            found.batches,
            self._fairness,
            block=space.head_steps[-1] if server.is_block_draft else 0,
            modules=server.num_mtp_modules,
        )
        estimates = search.estimates(space, widest, traffic)
        self._fairness = estimates[space.widest].fairness
        return estimates

    def _confirm(self, estimate: Contender) -> Finalist:
        """Serves the prompts with the estimate's setting. Only how a smaller k compares still comes from the replay."""
        found = self._trial(search.finalist(estimate), variants=None)
        k = max(found.batches[0].rounds)
        tokens = [answer.num_tokens for answer in found.answers]
        cut = [[rounds_if_cut(answer.rounds, smaller) for smaller in range(k + 1)] for answer in found.answers]
        traffic = by_kind(self._workload, tokens, cut)
        if estimate.modules == 1:  # an MTP head of several drafts otherwise when nothing is verified
            traffic = [real.scaled_to(each, k) for real, each in zip(traffic, estimate.traffic, strict=True)]
        rounds = [sum(counts) for counts in zip(*(answer.rounds for answer in found.answers), strict=True)]
        return Finalist(replace(estimate, traffic=traffic, batches=found.batches), found.drafter, rounds)

    def _try_suffix(self, speculative: Speculative) -> Finalist:
        """Stock's own speculator drafts after each token, so that one engine gives every k."""
        found = self._trial(speculative, variants=[])
        k = max(found.batches[0].rounds)
        runs = [answer.runs[0] for answer in found.answers]
        accepted = Counter(count for answer in runs for count in replay(answer.right, k))
        contender = Contender(speculative, replayed(self._workload, runs, k), found.batches, self._fairness)
        return Finalist(contender, found.drafter, [accepted[count] for count in range(k + 1)])

    def _trial(self, speculative: Speculative, variants: Sequence[Variant] | None) -> trial.Trial:
        line = replace(self._server.line, speculative=speculative)
        plan = trial.Plan(line, self._prompts, self._sizes, self._args.turns, variants)
        found = trial.in_own_process(trial.run_trial, plan)
        self._device = found.device
        if len(found.batches) < len(self._sizes):
            self._notes.append(
                f"With {speculative['method']} at k = {speculative['num_speculative_tokens']}, the KV cache cannot "
                f"hold {self._sizes[len(found.batches)]} of these requests."
            )
        return found

    def _result(self, finalists: list[Finalist]) -> Result:
        setup: Setup = {
            "target": self._args.target,
            "device": self._device,
            "max_num_seqs": self._server.max_num_seqs,
            "temperature": mean(prompt.temperature for prompt in self._prompts),
            "prompts": len(self._prompts),
            "left_out": self._sample.num_left_out,
            "prompt_tokens": fmean(prompt.num_tokens for prompt in self._prompts),
        }
        notes = list(dict.fromkeys(self._notes))
        if os.environ.get("TRITON_INTERPRET") == "1":
            notes.append("With no accelerator, stock's Triton kernels are interpreted, so its methods look too slow.")
        return Result(setup, finalists, notes, largest_k=self._server.k, largest_batch=self._server.largest_batch)


def _batch_sizes(asked: Sequence[int] | None, server: Server) -> list[int]:
    most = server.largest_batch
    flag = "--max-num-seqs" if most == server.max_num_seqs else "--max-num-active-seqs"
    if asked and max(asked) > most:
        raise ValueError(f"--batch has {max(asked)}, and {flag} is {most}.")
    return sorted(set(asked or (min(4**power, most) for power in range(most.bit_length() + 1))))
