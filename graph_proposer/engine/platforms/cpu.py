"""vLLM's own CPU backend."""

import logging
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

from graph_proposer.engine.loading.cpu_matrices import drop_matrices, keeping_matrices
from graph_proposer.engine.loading.key_norms import norm_keys_by_layer
from graph_proposer.engine.patches import Patch
from graph_proposer.engine.platforms.cpu_cache import reader_of
from graph_proposer.engine.platforms.cpu_lengths import shorten_drafts
from graph_proposer.engine.platforms.default import GraphRules, VllmPlatform, is_unquantized
from graph_proposer.kernels.cpu.build import cpu_kernels
from graph_proposer.reasons import HandOver
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.devices import gathers
from graph_proposer.serving.settings import Settings

logger = logging.getLogger("vllm.graph_proposer")

_AMX_FOR = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}  # as torch names the CPU's capabilities
_PACKED_LAYERS = LinearBase, ParallelLMHead


class CpuPlatform(VllmPlatform):
    needs_its_kernels = True
    stock_can_capture = False

    def __init__(self, speculator: Any, settings: Settings) -> None:
        super().__init__(speculator, settings)
        if self.ranks.size > 1:
            self.ranks = replace(self.ranks, sum=_sum_over_ranks)
            self.peers = replace(self.peers, sum=_sum_over_ranks)
        # Our kernels do not use AMX, so they would lose to vLLM's as soon as arithmetic sets the time.
        has_amx = torch.cpu.get_capabilities().get(_AMX_FOR.get(settings.dtype, ""), False)
        self._calls_linears_whole = has_amx and not settings.options.quantization
        # Ranks in lockstep would take unequal lengths for a step with a prompt. And with AMX, a hybrid target's fast
        # convolution needs all k drafts of every request.
        needs_all_k = settings.drafts_in_lockstep or (has_amx and speculator.vllm_config.model_config.is_hybrid)
        self.takes_draft_lengths = not needs_all_k
        self.has_warmed_up = False
        _capture_after_warm_up()

    @property
    def backend_of_kernels(self) -> str:
        """Plain torch would lose to stock's kernels, so a round with no graphs uses ours too."""
        return self.settings.backend

    @property
    def needs_its_graphs(self) -> bool:
        """Stock has no graphs here, but vLLM compiles its draft."""
        return True

    @staticmethod
    def reason_in_settings() -> HandOver | None:
        return None if torch.cpu.get_capabilities().get("avx2") else HandOver.CPU_WITHOUT_AVX2

    @staticmethod
    def graph_rules(vllm_config: Any) -> GraphRules:
        return GraphRules(lacks_cudagraph_mode=True)

    def reason_in_draft(self, layers: Sequence[Any], unsharded: Sequence[str]) -> HandOver | None:
        needs_kernels = self.settings.backend != "eager"
        return HandOver.NO_CPU_KERNELS if needs_kernels and self.peers.any(not _can_load_kernels()) else None

    def note_who_drafts(self, *, is_our_round: bool) -> None:
        """A server keeps the matrices once it serves, since a trainer may be updating them in place."""
        if not is_our_round and not self.has_warmed_up:
            drop_matrices(self.speculator.model)

    def loading(self) -> AbstractContextManager[object]:
        return nullcontext() if self.settings.hand_over or self._calls_linears_whole else keeping_matrices()

    def mend_draft(self, draft: Any) -> None:
        norm_keys_by_layer(draft)

    def is_matrix(self, layer: Any) -> bool:
        is_left_to_amx = self._calls_linears_whole and isinstance(layer, _PACKED_LAYERS)
        return self.has_rows(layer) and not is_left_to_amx

    def has_rows(self, layer: Any) -> bool:
        was_discarded = isinstance(layer, LinearBase) and is_unquantized(layer) and layer.weight.numel() == 0
        return is_unquantized(layer) and not was_discarded

    def note_new_values(self, layer: Any) -> None:
        """Stock multiplies by a packed copy of the weight, which would keep the old values."""
        if isinstance(layer, _PACKED_LAYERS) and self.has_rows(layer):
            layer.quant_method.process_weights_after_loading(layer)

    def readers(self, attention: Any) -> Sequence[Reader]:
        """Gathering would lose to stock's kernel, so there is no step down to it."""
        reader = reader_of(attention)
        if reader is None:
            return []
        return [reader.portable() if gathers(self.backend_of_kernels) else reader]


def _can_load_kernels() -> bool:
    try:
        cpu_kernels()
    except (OSError, RuntimeError) as error:
        logger.warning("graph-proposer has no CPU kernels. %s", error)
        return False
    return True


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
        runner.speculator.platform.has_warmed_up = True
        if lookup := runner.speculator.proposer.lookup:
            shorten_drafts(runner, lookup)
    return times
