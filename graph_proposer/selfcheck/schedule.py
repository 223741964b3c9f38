"""The self-check from start to end: first the eager round, and then each graph.

It only finds out what works. Its caller decides what follows from that, and reports it. Every fault is put to a vote
of the ranks, so that all of them come to the same result.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from graph_proposer.capture.backend import Backend
from graph_proposer.errors import describe
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import Captured, dummy_run
from graph_proposer.round.ranks import FailedElsewhere, RankGroup
from graph_proposer.selfcheck.fallback_order import Parts, StepDown, choose_graphs, choose_parts
from graph_proposer.selfcheck.graphs import GraphCheck, reader_fault, window_fault
from graph_proposer.selfcheck.judge import Judge
from graph_proposer.selfcheck.picks import Picks
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.selfcheck.reference import Comparison, compare_with_reference

PROBE_BLOCKS = 4


class CheckedGraphs(NamedTuple):
    backend: str
    dispatcher: Dispatcher  # it has the graphs that passed
    step_downs: list[StepDown]
    table: list[tuple[str, Captured]]  # every attempt at a bucket, after the name of its backend
    is_conclusive: bool  # False if the probes could not exercise the graphs fully, so that real rounds must


@dataclass(frozen=True, kw_only=True)
class SelfCheck:
    # The names of the parts to choose from, best first.
    kernels: Sequence[str]
    readers: Sequence[str]
    create_dispatcher: Callable[[Parts], Dispatcher]

    # What the round is compared with.
    comparison: Comparison
    picks: Picks
    has_quantized_layers: bool  # whether vLLM has quantized the draft, whose layers may then round their input

    ranks: RankGroup
    max_model_len: int
    window: int | None
    may_borrow_blocks: bool  # otherwise the probes have only the null block, which is always free

    # How the device captures a graph.
    create_backend: Callable[[str], Backend]
    capturing: Callable[[str], AbstractContextManager[object]]
    used_memory: Callable[[], int]

    def check_round(self) -> tuple[Parts | None, list[StepDown]]:
        """Returns the best parts with which the eager round agrees with the reference, if any, and the steps down."""
        return choose_parts(self.kernels, self.readers, self._fault_of_round)

    def capture(
        self, parts: Parts, backends: Sequence[str], buckets: Sequence[int], schedule: Sequence[int]
    ) -> CheckedGraphs:
        """Captures the buckets on one backend after the other, until their graphs agree with the eager round."""
        readers = self.readers[parts.reader :]
        dispatchers: dict[tuple[str, int], tuple[Dispatcher, bool]] = {}
        table: list[tuple[str, Captured]] = []

        def attempt(backend: str, reader: int) -> list[Captured]:
            dispatcher = self.create_dispatcher(parts._replace(reader=parts.reader + reader))
            rows, is_conclusive = self._capture_on(backend, dispatcher, buckets, schedule)
            dispatchers[backend, reader] = dispatcher, is_conclusive
            name = f"{backend}, {readers[reader]}" if reader else backend
            table.extend((name, row) for row in rows)
            return rows

        best, step_downs = choose_graphs(backends, readers, attempt)
        dispatcher, is_conclusive = dispatchers[best.backend, best.reader]
        return CheckedGraphs(best.backend, dispatcher, step_downs, table, is_conclusive)

    def judge_of(self, dispatcher: Dispatcher) -> Judge:
        head = dispatcher.round.head
        return Judge(
            head.weights.dtype,
            self.picks,
            is_quantized=head.operators.is_quantized or self.has_quantized_layers,
            has_experts=any(layer.experts for layer in head.weights.layers),
            ranks=self.ranks,
        )

    def _fault_of_round(self, parts: Parts) -> str | None:
        # Only kernels that cannot be built are a fault. A ValueError here is a limit that the settings have passed.
        fault = None
        try:
            dispatcher = self.create_dispatcher(parts)
        except (OSError, RuntimeError) as error:
            fault = describe(error)
        if fault := self.ranks.agreed(fault):
            return fault
        probes = self._probes_of(dispatcher)
        try:
            with probes.borrowing(), self.ranks.in_lockstep():
                return self._compare_round(dispatcher, probes)
        except FailedElsewhere as error:
            return str(error)
        except Exception as error:
            return self.ranks.agreed(describe(error))  # this meets whichever vote the other ranks have reached

    def _compare_round(self, dispatcher: Dispatcher, probes: Probes) -> str | None:
        judge = self.judge_of(dispatcher)
        verdicts = compare_with_reference(self.comparison, probes.on_plain_cache(self.window), judge, self.window)
        if dispatcher.overflow and not all(verdict.is_judged for verdict in verdicts):
            dispatcher.overflow.warn()
        if not any(verdict.is_judged for verdict in verdicts):
            return "that module's own states are not finite, so nothing can be compared"
        fault = next((verdict.fault for verdict in verdicts if verdict.fault), None)
        return fault or reader_fault(probes, judge) or window_fault(probes, judge)

    def _capture_on(
        self, name: str, dispatcher: Dispatcher, buckets: Sequence[int], schedule: Sequence[int]
    ) -> tuple[list[Captured], bool]:
        """Returns a row for each bucket, and whether the probes were conclusive."""
        fault = None
        try:
            backend = self.create_backend(name)
        except Exception as error:
            fault = describe(error)
        if fault := self.ranks.agreed(fault):
            return [Captured(bucket, f"capture failed: {fault}") for bucket in buckets], False
        probes = self._probes_of(dispatcher)
        with probes.borrowing():
            capturing = partial(self.capturing, name)
            check = GraphCheck(dispatcher, probes, self.judge_of(dispatcher), self.used_memory, capturing)
            is_first_rank = self.ranks.rank == 0
            rows = dummy_run(
                dispatcher, backend, buckets, schedule=schedule, capture=check.capture, show_progress=is_first_rank
            )
        return rows, self.may_borrow_blocks and check.judged_every_probe

    def _probes_of(self, dispatcher: Dispatcher) -> Probes:
        num_blocks = PROBE_BLOCKS if self.may_borrow_blocks else 1
        return Probes(dispatcher.round, self.picks, num_blocks, self.max_model_len)
