"""vLLM's own CPU backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from graph_proposer.engine.loading.cpu_matrices import keeping_matrices
from graph_proposer.engine.patches import Patch
from graph_proposer.engine.platforms.cpu_cache import reader_of
from graph_proposer.engine.platforms.default import GraphRules, VllmPlatform
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.devices import gathers
from graph_proposer.serving.settings import Settings


class CpuPlatform(VllmPlatform):
    needs_its_kernels = True

    def __init__(self, speculator: Any, settings: Settings) -> None:
        super().__init__(speculator, settings)
        if self.ranks.size > 1:
            self.ranks = replace(self.ranks, sum=_sum_over_ranks)
            self.peers = replace(self.peers, sum=_sum_over_ranks)
        # Our kernels do not use AMX, so they would lose to vLLM's as soon as arithmetic sets the time.
        has_amx = settings.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16", False)
        self._calls_linears_whole = has_amx and not settings.options.quantization
        _capture_after_warm_up()

    @property
    def backend_of_kernels(self) -> str:
        """Plain torch would lose to stock's kernels, so a round with no graphs uses ours too."""
        return self.settings.backend

    @staticmethod
    def graph_rules(vllm_config: Any) -> GraphRules:
        return GraphRules(lacks_cudagraph_mode=True)

    def loading(self) -> AbstractContextManager[object]:
        return nullcontext() if self.settings.hand_over or self._calls_linears_whole else keeping_matrices()

    def is_matrix(self, layer: Any) -> bool:
        if self._calls_linears_whole and isinstance(layer, LinearBase | ParallelLMHead):
            return False
        return self.has_rows(layer)

    def has_rows(self, layer: Any) -> bool:
        return super().is_matrix(layer) and not (isinstance(layer, LinearBase) and layer.weight.numel() == 0)

    def note_new_values(self, output_layer: Any) -> None:
        output_layer.quant_method.process_weights_after_loading(output_layer)  # which drops the packed copy

    def readers(self, attention: Any) -> Sequence[Reader]:
        """Gathering would lose to stock's kernel, so there is no step down to it."""
        reader = reader_of(attention)
        if reader is None:
            return []
        return [reader.portable() if gathers(self.backend_of_kernels) else reader]


@torch.library.custom_op("graph_proposer_ranks::sum", mutates_args=())
def _sum_over_ranks(x: Tensor) -> Tensor:
    """A graph can hold this operator. vLLM's own all-reduce works in place here, and is no operator."""
    total: Tensor = get_tp_group().all_reduce(x.clone(memory_format=torch.contiguous_format))
    return total


@_sum_over_ranks.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@cache
def _capture_after_warm_up() -> None:
    Patch.CPU_WARM_UP.wrap(_warm_up_and_capture)


def _warm_up_and_capture(warm_up: Callable[..., Any], worker: Any) -> Any:
    times = warm_up(worker)
    runner = worker.model_runner
    if isinstance(getattr(runner.speculator, "platform", None), CpuPlatform):  # a process may start other engines
        with runner.draft_context():
            runner.speculator.capture()
    return times
