"""Sets the round up, and steps down from whatever fails its check: reader, kernels, backend, and at last to stock.

Every fault is put to a vote of the tensor-parallel ranks, so they all take the same steps.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from vllm.distributed.parallel_state import graph_capture
from vllm.logger import init_logger
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from graph_proposer.attention.reader import Reader
from graph_proposer.capture.buckets import fit_buckets
from graph_proposer.draft.operators import Operators
from graph_proposer.proposer import GraphProposer
from graph_proposer.selfcheck.audit import Audit
from graph_proposer.selfcheck.graphs import Captured, FailedElsewhere, GraphCheck, describe
from graph_proposer.selfcheck.judge import Judge
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.serving.borrow import on_any_rank, tensor_parallel_ranks
from graph_proposer.serving.lockstep import in_lockstep
from graph_proposer.serving.parts import Parts
from graph_proposer.serving.stock_check import StockModule, stock_fault

logger = init_logger("vllm.graph_proposer")

PROBE_BLOCKS = 4
FIRST_ROUNDS = 2  # of each bucket, audited where the probes had only the null block
CLEARLY_SLOWER = 0.7


class StartUp:
    def __init__(self, speculator: Parts, readers: Sequence[Reader], *, has_blocks: bool) -> None:
        """`has_blocks` if the checks may borrow other blocks of the cache than the null block."""
        self._speculator, self._readers = speculator, readers
        self._num_blocks = PROBE_BLOCKS if has_blocks else 1
        self._stock = StockModule(speculator.model, speculator.attentions, speculator.vllm_config)
        self._reason = ""  # of the last step down. It is a label, so it quotes no error
        self._table: list[tuple[str, Captured]] = []

    def eager(self) -> GraphProposer | None:
        """The first round that agrees with vLLM's module, if any does. Only a part that is to blame is given up."""
        speculator, own, fault = self._speculator, self._readers, None
        for is_plain in (False,) if type(speculator.head.operators) is Operators else (False, True):
            if is_plain:
                speculator.head = speculator.create_head(Operators())
            for readers in self._reader_choices():
                proposer = speculator.create_proposer(readers)
                if found := self._eager_fault(proposer):
                    fault = fault or found
                    continue
                if readers is not own:
                    self._step_down("reader", f"{type(own[0]).__name__} failed its check ({fault})", "gathering")
                if is_plain:
                    self._step_down("kernels", f"the device's kernels failed their check ({fault})", "plain torch")
                logger.info("graph-proposer's round matches vLLM's draft module.")
                self._readers = readers
                return proposer
        self._step_down("self_check", f"the round differs from vLLM's draft module ({fault})", "stock")
        return None

    def graphs(self, proposer: GraphProposer) -> GraphProposer:
        """With the graphs of the first backend and reader whose buckets all pass, or else of those that had most."""
        speculator = self._speculator
        ladder = [(backend, readers) for readers in self._reader_choices() for backend in speculator.backends()]
        eager, best = proposer, (ladder[0][0], proposer, list[Captured]())
        for rung, (backend, readers) in enumerate(ladder):
            name = backend if readers is self._readers else f"{backend}, gathering"
            proposer = speculator.create_proposer(readers) if rung else eager
            rows = self._capture(proposer, backend)
            self._table += [(name, row) for row in rows]
            # A shortage of memory is no fault of this backend's, and the next would have no more.
            is_last = rung == len(ladder) - 1 or all(row.out_of_memory for row in rows if row.fault)
            if not rung or len(proposer.dispatcher.buckets) > len(best[1].dispatcher.buckets):
                best = backend, proposer, rows
            if failed := next((row for row in rows if row.fault), None):
                below = "the next backend or reader" if not is_last else "the other buckets or eager"
                reason = "out_of_memory" if failed.out_of_memory else "graph"
                self._step_down(reason, f"bucket {failed.bucket} on {name} was dropped ({failed.fault})", below)
            if is_last:
                break
        speculator.backend_name, proposer, kept = best
        first = FIRST_ROUNDS if self._num_blocks == 1 else 0
        if speculator.options.audit or first:
            proposer.audit = Audit(
                proposer.dispatcher, self._judge(), proposer.counts, speculator.options.audit, first, gpu_sync_allowed
            )
        self._log_table(kept)
        return proposer

    def publish(self, proposer: GraphProposer) -> None:
        speculator, buckets = self._speculator, proposer.dispatcher.buckets
        backend = speculator.backend_name if buckets else "eager"
        reason = self._reason or speculator.setting_without_graphs or ("" if buckets else "not_captured")
        if buckets and not reason and speculator.options.backend not in ("auto", backend):
            reason = "unsupported_draft"
        speculator.counts.drafting_on(backend, reason, "stepped_down" if self._reason else "passed")
        speculator.counts.serving_with(buckets)

    def _reader_choices(self) -> list[Sequence[Reader]]:
        portable = [reader.portable() for reader in self._readers]
        return [self._readers] if portable[0] is self._readers[0] else [self._readers, portable]

    def _eager_fault(self, proposer: GraphProposer) -> str | None:
        probes, judge = self._probes(proposer), self._judge(greedy=True)
        try:
            with probes.borrowing_blocks(), in_lockstep():
                fault = stock_fault(self._stock, probes, judge, self._speculator.options.window)
                return fault or GraphCheck(probes, judge).reader_fault()
        except FailedElsewhere as error:
            return str(error)
        except Exception as error:
            return judge.agreed(describe(error))  # meets whichever vote the other ranks have reached

    def _capture(self, proposer: GraphProposer, name: str) -> list[Captured]:
        speculator, probes, judge, fault = self._speculator, self._probes(proposer), self._judge(greedy=True), None
        try:
            backend = speculator.create_backend(name)
        except Exception as error:
            fault = describe(error)
        if fault := judge.agreed(fault):
            buckets = fit_buckets(speculator.buckets(None), speculator.max_num_reqs)
            return [Captured(bucket, f"capture failed: {fault}") for bucket in buckets]
        with probes.borrowing_blocks():
            # vLLM's CUDA collectives must know that they are being captured, and can replay only once that is over.
            capturing = partial(graph_capture, speculator.device) if name == "cuda" else nullcontext
            check = GraphCheck(probes, judge, speculator.used_memory, capturing, in_lockstep)
            is_first = tensor_parallel_ranks().rank == 0
            return proposer.dummy_run(backend, speculator.buckets(backend), show_progress=is_first, check=check)

    def _probes(self, proposer: GraphProposer) -> Probes:
        self._speculator.idx_mapping.fill_(-1)  # rows of no request: the sampler is greedy and stores no logits
        return Probes(proposer.dispatcher, self._num_blocks, self._speculator.max_model_len)

    def _judge(self, *, greedy: bool = False) -> Judge:
        speculator, head = self._speculator, self._speculator.head
        is_int8 = speculator.options.quantization and head.operators.copies_weights
        # A quantized layer may round its input, and so magnify a difference in the last bit.
        is_quantized = is_int8 or speculator.draft_model_config.quantization
        logits = self._stock.logits if greedy or head.sampler is None else None
        routed = any(block.experts for block in head.weights.blocks)
        return Judge(torch.int8 if is_quantized else speculator.dtype, routed, logits, on_any_rank)

    def _step_down(self, reason: str, what: str, to: str) -> None:
        self._reason = reason
        self._speculator.step_down(what, to)

    def _log_table(self, kept: Sequence[Captured]) -> None:
        if tensor_parallel_ranks().rank:
            return
        lines = [f"{'bucket':>6}  {'backend':<19} {'capture':>8} {'memory':>9} {'vs eager':>9}  check"]
        for backend, row in self._table:
            speed = "-" if row.speedup is None else f"{row.speedup:.1f}x"
            cost = f"{row.seconds:6.1f} s {row.memory_bytes >> 20:5d} MiB"
            lines.append(f"{row.bucket:6d}  {backend:<19} {cost} {speed:>9}  {row.fault or 'passed'}")
        logger.info("graph-proposer's graphs, each checked against eager:\n%s", "\n".join(lines))
        if slow := [row.bucket for row in kept if row.speedup and row.speedup < CLEARLY_SLOWER]:
            logger.warning(
                "graph-proposer's graphs of buckets %s ran slower than eager, in one short trial. They stay in use. "
                "If `graph-proposer bench` agrees, leave them out of speculator_options.buckets.",
                slow,
            )
