"""vLLM's speculator life cycle, mapped onto GraphProposer.

The stock speculator stays underneath: it loads the head, owns its cache, and takes over whatever the round does not
serve. Another platform derives from this class and its own stock one, and overrides the `create_*` methods.
"""

import time
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import graph_capture
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

from capture.backend import Backend, create_backend, resolve_backend
from capture.buckets import fit_buckets, thin_buckets
from capture.build_cache import compiler
from graph_proposer.attention.gather import gather_peak_bytes
from graph_proposer.attention.reader import Reader
from graph_proposer.attention.state import Progress
from graph_proposer.batch import Batch
from graph_proposer.devices import operators_for, reader_for
from graph_proposer.draft.eagle3 import Eagle3
from graph_proposer.proposer import GraphProposer
from graph_proposer.serving.borrow import borrow_eagle3, split_cache, tensor_parallel_ranks
from graph_proposer.serving.handover import handover_reason
from graph_proposer.serving.metrics import create_counts
from graph_proposer.serving.options import Options

logger = init_logger("vllm.graph_proposer")


class GraphEagle3Speculator(EagleSpeculator):
    # For the benchmark, which times both speculators in one engine.
    also_capture_stock: ClassVar[bool] = False

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.options = Options.parse(self.speculative_config.speculator_options)
        self.backend_name = resolve_backend(self.options.backend, current_platform.device_type)
        self.handed_over: str | None = None
        self.proposer: GraphProposer | None = None
        self._backend: Backend | None = None
        self.start_up_seconds = 0.0  # packing weights and capturing
        if self._kernels_of() == "inductor":
            compiler()  # fail before any weights load

    def handover_reason(self) -> str | None:
        return handover_reason(self)

    def create_head(self) -> Eagle3:
        operators = operators_for(self._kernels_of(), self.options.quantization)
        return Eagle3(borrow_eagle3(self.model), operators, tensor_parallel_ranks())

    def create_reader(self, attention: Any) -> Reader | None:
        """For the cache of the draft's attention layer, or None if its layout is unknown."""
        views = split_cache(attention)
        return None if views is None else reader_for(self._kernels_of(), *views)

    def create_backend(self) -> Backend:
        return create_backend(self.backend_name)

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        lengths: NDArray[np.int32] = input_batch.num_computed_tokens_np
        return lengths

    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        if reason := self.handover_reason():
            self._hand_over(reason)
            return
        start = time.perf_counter()
        self.head = self.create_head()
        self.start_up_seconds += time.perf_counter() - start
        self._counts = create_counts(tensor_parallel_ranks().rank)
        if self.backend_name in ("inductor", "cuda") and not self.head.weights.is_plain:
            self._hand_over(f"a head with quantized or custom layers on the {self.backend_name} backend")
        elif setting := self._setting_without_graphs():
            logger.info("graph-proposer drafts eagerly, with no graphs, because of %s.", setting)
        else:
            self._backend = self.create_backend()

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        self.proposer = None  # a new cache follows, and the graphs point into the old one

    def capture(self) -> None:
        proposer = self._current_proposer()
        if proposer is None or self.also_capture_stock:
            super().capture()
        if proposer is not None and self._backend is not None:
            start = time.perf_counter()
            # vLLM's CUDA collectives must know that they are being captured.
            with graph_capture(self.device) if self.backend_name == "cuda" else nullcontext():
                proposer.dummy_run(self._backend, self._buckets(), show_progress=tensor_parallel_ranks().rank == 0)
            self.start_up_seconds += time.perf_counter() - start
            buckets, seconds = proposer.dispatcher.buckets, self.start_up_seconds
            logger.info("graph-proposer captured buckets %s on %s in %.1f s.", buckets, self.backend_name, seconds)

    @torch.inference_mode()
    def propose(
        self,
        input_batch: Any,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, Tensor],
        last_hidden_states: Tensor,  # [num_tokens_padded, hidden], as is each of aux_hidden_states
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,  # [num_reqs]; 0 in an unfinished prefill
        num_rejected: Tensor,  # [num_reqs]
        last_sampled: Tensor,  # [max_num_reqs, 1], by request slot
        next_prefill_tokens: Tensor,  # [1, max_num_reqs], by request slot
        *sampling: Tensor,
        **step: Any,
    ) -> Any:
        # The memory profile runs before there is a cache. The stock pass bounds what our ingestion needs.
        proposer = None if step.get("skip_attn_for_dummy_run") else self._current_proposer()
        if proposer is None:
            if step.get("is_profile") and not self.handed_over:
                self._reserve_for_gathering()
            return self.stock_propose(
                input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states,
                num_sampled, num_rejected, last_sampled, next_prefill_tokens, *sampling, **step,
            )  # fmt: skip
        num_reqs, num_tokens = input_batch.num_reqs, input_batch.num_tokens
        if step.get("dummy_run"):  # its rows name stale block tables, and nobody reads its drafts
            return self.draft_tokens[:num_reqs]

        next_tokens = last_sampled.view(-1)[input_batch.idx_mapping]
        if input_batch.has_prefill:
            next_tokens = torch.where(num_sampled > 0, next_tokens, next_prefill_tokens[0, input_batch.idx_mapping])
        batch = Batch(
            states=[states[:num_tokens] for states in aux_hidden_states or [last_hidden_states]],
            token_ids=input_batch.input_ids[:num_tokens],
            positions=input_batch.positions[:num_tokens],
            slots=slot_mappings[self._layer_name][:num_tokens],
            query_starts=input_batch.query_start_loc[:num_reqs],
            query_ends=input_batch.query_start_loc[1 : num_reqs + 1],
            seq_lens=input_batch.seq_lens[:num_reqs],
            num_rejected=num_rejected,
            next_tokens=next_tokens,
            block_table=self._block_table[:num_reqs],
            progress=Progress(
                input_batch.num_scheduled_tokens,
                self.host_context_lens(input_batch),
                input_batch.prefill_len_np,
                input_batch.decode_graph_eligible,
            ),
        )
        return proposer.propose(batch, wants_drafts=step.get("num_speculative_tokens") != 0)

    def stock_propose(self, *args: Any, **kwargs: Any) -> Any:
        return super().propose(*args, **kwargs)

    def shutdown(self) -> None:
        self.proposer = self._backend = None
        super().shutdown()

    def _current_proposer(self) -> GraphProposer | None:
        """None once handed over. Built on first use, because vLLM allocates the cache after its last set-up call."""
        if self.proposer is None and not self.handed_over:
            (self._layer_name,) = self.draft_attn_layer_names
            (group,) = (group.kv_cache_group_id for groups in self.attn_groups for group in groups)
            self._block_table = self.block_tables.input_block_tables[group]
            reader = self.create_reader(self.model.model.layers[0].self_attn.attn)
            if reader is None or reader.block_size != self.block_tables.block_sizes[group]:
                self._hand_over("this KV cache layout")
                return None
            self.proposer = GraphProposer(
                self.head,
                reader,
                k=self.num_speculative_steps,
                max_num_reqs=self.max_num_reqs,
                max_blocks=self._block_table.shape[1],
                counts=self._counts,
                window=self.options.window,
            )
        return self.proposer

    def _reserve_for_gathering(self) -> None:
        """Shows the memory profile the peak of the gather reader, which any backend but these may use."""
        if self._kernels_of() not in ("inductor", "cuda"):
            attention = self.model.model.layers[0].self_attn
            peak = gather_peak_bytes(self.max_num_reqs, self.max_model_len, attention.kv_size)
            torch.empty(peak, dtype=torch.uint8, device=self.device)

    def _hand_over(self, reason: str) -> None:
        self.handed_over = reason
        logger.warning("graph-proposer does not serve %s, so vLLM's stock eagle3 speculator drafts.", reason)

    def _kernels_of(self) -> str:
        """Whose kernels to use. Without graphs or int8 a run keeps to plain torch, and so needs no compiler."""
        return "eager" if self._setting_without_graphs() and not self.options.quantization else self.backend_name

    def _setting_without_graphs(self) -> str | None:
        settings = {
            "enforce_eager": self.vllm_config.model_config.enforce_eager,
            "enforce_eager in --speculative-config": self.speculative_config.enforce_eager,
            "cudagraph_mode NONE": self.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE,
            "the eager backend": self.backend_name == "eager",
        }
        return next((setting for setting, is_set in settings.items() if is_set), None)

    def _buckets(self) -> list[int]:
        if self.options.buckets:
            return self.options.buckets
        # Under PIECEWISE vLLM may resolve no decode sizes, and the draft is still captured whole.
        sizes = self.vllm_config.compilation_config.decode_cudagraph_capture_request_sizes
        buckets = fit_buckets(sizes or (2**n for n in range(self.max_num_reqs.bit_length() + 1)), self.max_num_reqs)
        limit = self._backend and self._backend.max_default_buckets
        if not limit or len(buckets) <= limit:
            return buckets
        logger.info(
            "graph-proposer thins %d buckets to %d, since %s compiles each. Set speculator_options.buckets to choose.",
            *(len(buckets), limit, self.backend_name),
        )
        return thin_buckets(buckets, limit)
