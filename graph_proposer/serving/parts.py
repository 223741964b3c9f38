"""The parts that a round is built from, as this platform makes them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

from graph_proposer.attention.gather import gather_peak_bytes
from graph_proposer.attention.reader import Reader
from graph_proposer.capture.backend import Backend, create_backend, resolve_backend
from graph_proposer.capture.build_cache import compiler
from graph_proposer.counts import Counts
from graph_proposer.devices import operators_for, reader_for
from graph_proposer.draft.head import Head, Sampler
from graph_proposer.draft.operators import Operators
from graph_proposer.draft.weights import HeadWeights
from graph_proposer.proposer import GraphProposer
from graph_proposer.serving.borrow import split_cache, tensor_parallel_ranks
from graph_proposer.serving.families import Family, family_of
from graph_proposer.serving.frontend.options import Options
from graph_proposer.serving.handover import handover_reason
from graph_proposer.serving.lender import forward_context, is_unquantized, whole
from graph_proposer.serving.metrics import create_counts
from graph_proposer.serving.settings import default_buckets, draft_schedule, setting_without_graphs
from graph_proposer.serving.step import Step, connector_hooks

logger = init_logger("vllm.graph_proposer")


class Parts(AutoRegressiveSpeculator):
    head: Head[HeadWeights]
    max_blocks: int  # the width of the block table, once there is a cache

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.options = Options.parse(self.speculative_config.speculator_options)
        self.backend_name = self.first_backend = resolve_backend(self.options.backend, current_platform.device_type)
        if self._kernels_of() == "inductor":
            compiler()  # fail before any weights load

    # What another platform overrides.

    def handover_reason(self) -> str | None:
        return handover_reason(self)

    def is_plain(self, layer: Any) -> bool:
        """Whether a layer's weight is an ordinary matrix."""
        return is_unquantized(layer)

    def create_operators(self) -> Operators:
        return operators_for(self._kernels_of(), self.options.quantization)

    def create_reader(self, attention: Any) -> Reader | None:
        """For the cache of one attention layer, or None if its layout is unknown."""
        views = split_cache(attention)
        return None if views is None else reader_for(self._kernels_of(), *views)

    def prepare_backends(self) -> None:
        """Called at load if graphs are wanted, before vLLM compiles anything."""

    def backends(self) -> list[str]:
        """In the order that they are tried."""
        return [self.first_backend]

    def create_backend(self, name: str | None = None) -> Backend:
        return create_backend(name or self.backend_name)

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        lengths: NDArray[np.int32] = input_batch.num_computed_tokens_np
        return lengths

    def connector_hooks(self, step: Step) -> AbstractContextManager[None]:
        return connector_hooks(self.attentions, step.attn_metadata)

    def used_memory(self) -> int:
        if self.device.type == "cpu":
            return int(psutil.Process().memory_info().rss)
        free, total = current_platform.mem_get_info()
        return int(total - free)

    # What follows from those.

    @property
    def family(self) -> Family:
        family = family_of(self.model)
        assert family is not None, "an unknown draft is handed over"
        return family

    @cached_property
    def layers(self) -> list[Any]:
        return self.family.layers(self.model)

    @cached_property
    def attentions(self) -> list[Any]:
        return [layer.self_attn.attn for layer in self.layers]

    @cached_property
    def counts(self) -> Counts:
        return create_counts(self.vllm_config, tensor_parallel_ranks().rank)

    @property
    def setting_without_graphs(self) -> str | None:
        return setting_without_graphs(self.vllm_config, self.first_backend)

    def borrow_weights(self) -> HeadWeights:
        weights: HeadWeights = self.family.weights(self.model, self.is_plain, self.vllm_config)
        return weights

    def create_head(self, operators: Operators | None = None) -> Head[HeadWeights]:
        head = self.family.head(self.borrow_weights(), operators or self.create_operators(), tensor_parallel_ranks())
        if self.draft_logits is not None:
            head.sampler = self._create_sampler()
        return head

    def create_proposer(self, readers: Sequence[Reader]) -> GraphProposer:
        return GraphProposer(
            self.head,
            readers,
            k=self.num_speculative_steps,
            max_num_reqs=self.max_num_reqs,
            max_blocks=self.max_blocks,
            window=self.options.window,
            counts=self.counts,
            schedule=draft_schedule(self.vllm_config),
        )

    def buckets(self, backend: Backend | None) -> list[int]:
        limit = None if backend is None else backend.max_default_buckets
        return self.options.buckets or default_buckets(self.vllm_config, limit)

    def step_down(self, what: str, to: str) -> None:
        if self.options.strict:
            raise ValueError(f"graph-proposer stops, because speculator_options.strict is set and {what}.")
        logger.warning("graph-proposer steps down to %s, because %s.", to, what)

    def reserve_for_gathering(self) -> None:
        """Shows the memory profile the peak of the gather reader, where the round will use it."""
        attention = self.attentions[0]
        peak = gather_peak_bytes(self.max_num_reqs, self.max_model_len, attention.num_kv_heads * attention.head_size)
        if self._kernels_of() not in ("inductor", "cuda") or any(each.sliding_window for each in self.attentions):
            torch.empty(peak, dtype=torch.uint8, device=self.device)

    def _create_sampler(self) -> Sampler:
        """Stock's own, so that its noise, and the logits that it stores for verification, are what vLLM expects."""

        def sample(states: Tensor, positions: Tensor, step: Tensor) -> Tensor:
            requests = self.idx_mapping[: len(states)], self.temperature, self.seeds  # padded rows map to -1
            with forward_context(self.vllm_config, len(states)):
                tokens: Tensor = self.sample_draft(states[:, 0], positions[:, 0], *requests, step, self.draft_logits)
            return tokens[:, None]

        call, steps = whole(sample, (), self.draft_tokens), torch.arange(self.num_speculative_steps, device=self.device)
        # Each its own tensor: kernels expect an aligned pointer.
        columns = [step.clone() for step in steps]
        return lambda states, positions, step: call(states, positions.contiguous(), columns[step])

    def _kernels_of(self) -> str:
        """Whose kernels to use. Without graphs or int8 a run keeps to plain torch, and so needs no compiler."""
        return "eager" if self.setting_without_graphs and not self.options.quantization else self.first_backend
