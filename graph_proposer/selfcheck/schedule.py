"""Runs the self-check's trials on this engine. selfcheck/ladder.py says which to run, and what follows from them.

Every fault is put to a vote of the ranks, so they all take the same steps.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from graph_proposer.capture.buckets import fit_buckets
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.ranks import FailedElsewhere, RankGroup
from graph_proposer.selfcheck.audit import Audit
from graph_proposer.selfcheck.graphs import Captured, GraphCheck, describe
from graph_proposer.selfcheck.judge import Judge
from graph_proposer.selfcheck.fallback_order import Parts, StepDown, choose_graphs, choose_parts
from graph_proposer.selfcheck.picks import GreedyPicks
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.selfcheck.reference import compare_with_reference
from graph_proposer.serving.buckets import default_buckets, draft_schedule
from graph_proposer.engine.cache import DraftCache
from graph_proposer.serving.options import Options
from graph_proposer.serving.heads import Heads
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.report.status import Status
from graph_proposer.engine.draft.reference import StockModule

logger = init_logger("vllm.graph_proposer")

PROBE_BLOCKS = 4
FIRST_ROUNDS = 2  # of each bucket, audited after a weight update, or if the probes could not prove the graphs


class Trials:
    def __init__(
        self,
        speculator: Any,
        options: Options,
        platform: Platform,
        ranks: RankGroup,
        status: Status,
        heads: Heads,
        cache: DraftCache,
        stock_buckets: Callable[[], list[int]],
    ) -> None:
        self._speculator, self._options, self._platform, self._ranks = speculator, options, platform, ranks
        self._status, self._heads, self._cache = status, heads, cache
        self._module = StockModule(heads.draft.model, heads.draft.layers, speculator.vllm_config)
        self._parts, self._probe_blocks = Parts(0, 0), 1
        self._stock_buckets = stock_buckets
        self._eager_steps: list[StepDown] = []
        self.steps: list[StepDown] = []  # those of the eager round's check, and of the latest capture
        self.retired: set[int] = set()  # buckets that failed an audit. The probes had passed them, and would again

    def check_eagerly(self, *, may_borrow_blocks: bool) -> Dispatcher | None:
        """The first round that agrees with vLLM's module, or None if stock drafts. The null block is always free."""
        self._probe_blocks = PROBE_BLOCKS if may_borrow_blocks else 1
        parts, steps = choose_parts(list(self._heads.kernels), self._cache.reader_names, self._eager_fault)
        if parts and parts.kernels and self._platform.needs_its_kernels and self._options.backend == "auto":
            because = f"{steps[-1].because}, and without them the round is slower than stock's"
            parts, steps = None, [StepDown("kernels", "stock", because)]
        self._status.step_down(steps)
        self.steps = self._eager_steps = steps
        if parts is None:
            return None
        logger.info("graph-proposer's round matches vLLM's draft module.")
        self._parts = parts
        return self._dispatcher(parts)

    def capture(self) -> tuple[str, Dispatcher]:
        """The backend that came out best, and the dispatcher that has its graphs."""
        attempts: dict[tuple[str, int], tuple[Dispatcher, list[Captured], bool]] = {}
        readers = self._cache.reader_names[self._parts.reader :]

        def attempt(backend: str, reader: int) -> list[Captured]:
            dispatcher = self._dispatcher(self._parts._replace(reader=self._parts.reader + reader))
            rows, is_proven = self._capture(dispatcher, backend)
            attempts[backend, reader] = dispatcher, rows, is_proven
            return rows

        best, steps = choose_graphs(self._platform.backends(), readers, attempt)
        self._status.step_down(steps)
        self.steps = [*self._eager_steps, *steps]
        names = {
            (backend, reader): f"{backend}, {readers[reader]}" if reader else backend for backend, reader in attempts
        }
        self._status.log_table([(names[key], row) for key, (_, rows, _) in attempts.items() for row in rows])
        dispatcher, _, is_proven = attempts[best.backend, best.reader]
        self.audit(dispatcher, first_rounds=not is_proven)
        return best.backend, dispatcher

    def audit(self, dispatcher: Dispatcher, *, first_rounds: bool) -> None:
        if self._options.audit or first_rounds:
            # Weakly, or the two would keep each other alive, and with them old graphs and a cache that vLLM has freed.
            owner, first = weakref.proxy(dispatcher), FIRST_ROUNDS if first_rounds else 0
            judge, every = self._judge(dispatcher), self._options.audit
            dispatcher.audit = Audit(owner, judge, every, first, gpu_sync_allowed, self.retired.add)

    def _eager_fault(self, parts: Parts) -> str | None:
        # Only kernels that cannot be built are a fault. A ValueError here is a limit that the settings have passed.
        try:
            dispatcher, fault = self._dispatcher(parts), None
        except (OSError, RuntimeError) as error:
            fault = describe(error)
        if fault := self._ranks.agreed(fault):
            return fault
        probes, judge = self._probes(dispatcher), self._judge(dispatcher)
        try:
            with probes.borrowing(), self._ranks.in_lockstep():
                comparison = self._heads.draft.family.comparison(self._module)
                verdicts = compare_with_reference(comparison, probes, replace(judge, head=None), self._options.window)
                if not all(verdict.is_judged for verdict in verdicts):
                    self._status.overflow.warn()
                if not any(verdict.is_judged for verdict in verdicts):
                    return "that module's own states are not finite, so nothing can be compared"
                fault = next((verdict.fault for verdict in verdicts if verdict.fault), None)
                return fault or GraphCheck(dispatcher, probes, judge).reader_fault()
        except FailedElsewhere as error:
            return str(error)
        except Exception as error:
            return self._ranks.agreed(describe(error))  # meets whichever vote the other ranks have reached

    def _capture(self, dispatcher: Dispatcher, name: str) -> tuple[list[Captured], bool]:
        """A row for each bucket, and whether the probes were enough to prove the graphs."""
        config, fault = self._speculator.vllm_config, None
        try:
            backend = self._platform.create_backend(name)
        except Exception as error:
            fault = describe(error)
        if fault := self._ranks.agreed(fault):
            buckets = self.planned_buckets()
            return [Captured(bucket, f"capture failed: {fault}") for bucket in buckets], False
        probes, capturing = self._probes(dispatcher), partial(self._platform.capturing, name)
        with probes.borrowing():
            check = GraphCheck(dispatcher, probes, self._judge(dispatcher), self._platform.used_memory, capturing)
            rows = dummy_run(
                dispatcher,
                backend,
                self.planned_buckets(backend.max_default_buckets),
                schedule=draft_schedule(config),
                check=check,
                show_progress=self._ranks.rank == 0,
            )
        return rows, self._probe_blocks > 1 and check.judged_every_probe

    def planned_buckets(self, limit: int | None = None) -> list[int]:
        wanted = self._options.buckets or default_buckets(self._speculator.vllm_config, limit, self._stock_buckets())
        sizes = fit_buckets(wanted, self._speculator.max_num_reqs)
        obstacles = {size: obstacle for size in sizes if (obstacle := self._platform.bucket_obstacle(size))}
        if obstacles:
            logger.info_once("graph-proposer leaves out buckets %s: %s.", str([*obstacles]), obstacles[max(obstacles)])
        return [size for size in sizes if size not in obstacles and size not in self.retired]

    def _dispatcher(self, parts: Parts) -> Dispatcher:
        round = self._heads.draft.family.round(
            self._heads.on(parts.kernels),
            self._cache.readers[parts.reader],
            k=self._speculator.num_speculative_steps,
            max_num_reqs=self._speculator.max_num_reqs,
            max_blocks=self._cache.max_blocks,
            window=self._options.window,
        )
        return Dispatcher(round, self._status.counts, self._status.overflow)

    def _probes(self, dispatcher: Dispatcher) -> Probes:
        picks = self._judge(dispatcher).picks
        return Probes(dispatcher.round, picks, self._probe_blocks, self._speculator.max_model_len)

    def _judge(self, dispatcher: Dispatcher) -> Judge:
        head = dispatcher.round.head
        # A quantized layer may round its input, and so magnify a difference in the last bit.
        is_quantized = head.operators.is_quantized or self._speculator.draft_model_config.quantization
        picks = self._heads.sampling or GreedyPicks(partial(self._heads.draft.logits, self._speculator.vllm_config))
        routed = any(block.experts for block in head.weights.blocks)
        return Judge(torch.int8 if is_quantized else self._speculator.dtype, picks, routed, self._ranks, head)
