"""Holds each of stock's graphs to stock's eager pass, on real rounds. Ranks count alike and vote, so they agree.

A round that passes runs once more from its graphs. So the cache and the stored logits end as they would have unaudited.
"""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from graph_proposer.counts import AuditResult, Counts
from graph_proposer.ranks import RankGroup
from graph_proposer.selfcheck.judge import MAX_DOUBTS
from graph_proposer.selfcheck.rounding import SHAKEN_RUNS, Shake, least_tolerance, row_errors, tolerance_for
from graph_proposer.serving.platforms.base import Platform
from graph_proposer.serving.step import Step
from graph_proposer.serving.watch.graphs import Graph, Passes, StockGraphs
from graph_proposer.serving.watch.rewind import Rewind

logger = init_logger("vllm.graph_proposer")

FIRST_ROUNDS = 3  # that each graph has to pass


class Outcome(NamedTuple):
    drafts: Tensor  # [num_reqs, num_drafts], on the host
    states: Tensor | None  # [num_reqs, hidden]: the last that the round fed back. A stand-alone draft has none

    def errors(self, expected: "Outcome") -> Tensor:
        """[num_reqs]; infinite where the drafts differ."""
        errors = torch.zeros(len(self.drafts), device="cpu")
        if self.states is not None and expected.states is not None:
            errors = row_errors(self.states, expected.states)
        return errors.masked_fill((self.drafts != expected.drafts).any(1), torch.inf)


class StockAudit:
    def __init__(
        self,
        platform: Platform,
        run: Callable[[Step], Tensor],
        graphs: StockGraphs,
        every: int | None,
        ranks: RankGroup,
        counts: Counts,
    ) -> None:
        self._platform, self._speculator, self._run, self._graphs = platform, platform.speculator, run, graphs
        self._every, self._ranks, self._counts = every, ranks, counts
        self._rounds: Counter[Graph] = Counter()
        self._passed: Counter[Graph] = Counter()
        self._doubts: Counter[Graph] = Counter()  # in a row

    def start_over(self) -> None:
        """Each graph has to pass its first rounds again."""
        self._passed.clear()

    def propose(self, step: Step, passes: Passes) -> Tensor:
        rewind: Rewind | None = None

        def before(graphs: list[Graph]) -> None:
            nonlocal rewind
            self._rounds.update(graphs)
            if any(map(self._is_due, graphs)):
                rewind = Rewind(self._platform, step)

        if passes.num_drafts and not step.has_embeddings:
            passes.before = before
        with self._graphs.noting(passes):
            drafts = self._run(step)
        if rewind is None or not passes.graphs:
            return drafts
        with gpu_sync_allowed():
            result = self._judge(self._outcome(step, drafts), passes.graphs, rewind)
            self._counts.audit(result)
            with self._graphs.noting(Passes(only=[] if result == "mismatch" else None)):
                return self._run(rewind())

    def _is_due(self, graph: Graph) -> bool:
        is_its_turn = self._every and self._rounds[graph] % self._every == 0
        return bool(is_its_turn or self._doubts[graph] or self._passed[graph] < FIRST_ROUNDS)

    def _judge(self, found: Outcome, graphs: list[Graph], rewind: Rewind) -> AuditResult:
        expected = self._again(rewind(), [])
        if self._ranks.any(expected.states is not None and not expected.states.isfinite().all()):
            return "skipped"
        tolerance = least_tolerance(self._speculator.dtype)

        def differs(outcome: Outcome) -> bool:
            """For most requests. A tie between two tokens or two experts moves a few."""
            return self._ranks.any(bool(outcome.errors(expected).median() > tolerance))

        if differs(found):
            tolerance = max(tolerance, tolerance_for(self._rounding(expected, rewind)))
        is_in_doubt = differs(found)
        for graph in graphs:
            self._passed[graph] += not is_in_doubt
            self._doubts[graph] = self._doubts[graph] + 1 if is_in_doubt else 0
        suspects = [graph for graph in graphs if self._doubts[graph] >= MAX_DOUBTS]
        if not suspects:
            return "skipped" if is_in_doubt else "passed"

        # A round has up to two graphs. Only one that also differs by itself is to blame.
        faulty = [graph for graph in graphs if differs(self._again(rewind(), [graph]))] or graphs
        for graph in graphs:
            if graph not in faulty:
                self._doubts[graph] = 0
        retiring = [graph for graph in faulty if graph in suspects]
        for graph in retiring:
            self._graphs.retired.add(graph)
            logger.warning(
                "graph-proposer retired stock's graph of %s, which differed from eager in %d rounds in a row.",
                *(graph, MAX_DOUBTS),
            )
        return "mismatch" if retiring else "skipped"

    def _rounding(self, expected: Outcome, rewind: Rewind) -> float:
        """How far the median request's state moves if the target's states are shaken, and all then rounds anew."""
        if expected.states is None:
            return 0.0
        shake, errors = Shake(self._speculator.dtype), []
        for _ in range(SHAKEN_RUNS):
            step = rewind()
            aux = step.aux_hidden_states and list(map(shake, step.aux_hidden_states))
            step = step._replace(last_hidden_states=shake(step.last_hidden_states), aux_hidden_states=aux)
            errors.append(self._again(step, []).errors(expected))
        finite = torch.cat(errors)[torch.cat(errors).isfinite()]
        return float(finite.median()) if len(finite) else 0.0

    def _again(self, step: Step, graphs: Collection[Graph]) -> Outcome:
        with self._graphs.noting(Passes(only=graphs)):
            return self._outcome(step, self._run(step))

    def _outcome(self, step: Step, drafts: Tensor) -> Outcome:
        """Copies, since the next run has the same buffers."""
        speculator, num_reqs, wanted = self._speculator, step.input_batch.num_reqs, step.num_speculative_tokens
        states = getattr(speculator, "hidden_states", None)
        if hasattr(speculator, "cudagraph_manager"):  # with several modules, every token keeps its row
            states = speculator.hidden_states[speculator.last_token_indices[:num_reqs]]
        elif wanted not in (None, 1, speculator.num_speculative_steps):  # a graph may run more steps than are wanted
            states = None
        return Outcome(drafts[:, :wanted].cpu().clone(), None if states is None else states[:num_reqs].cpu().clone())
