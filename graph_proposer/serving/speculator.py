"""vLLM's speculator life cycle, mapped onto GraphProposer.

The stock speculator stays underneath: it loads the draft, owns its cache, and takes over whatever the round does not
serve. Another platform derives from these classes and its own stock ones, and overrides those of Parts.
"""

import time
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from vllm.logger import init_logger
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from graph_proposer.dispatcher import Fallback
from graph_proposer.proposer import GraphProposer
from graph_proposer.serving.borrow import Pages, on_any_rank
from graph_proposer.serving.memory import addresses, has_stale_copy, lies_within
from graph_proposer.serving.parts import Parts
from graph_proposer.serving.settings import announce_handover
from graph_proposer.serving.sharing import load_beside
from graph_proposer.serving.start_up import StartUp
from graph_proposer.serving.step import Step

logger = init_logger("vllm.graph_proposer")


class GraphSpeculator(Parts):
    # For the benchmark, which times both speculators in one engine.
    also_capture_stock: ClassVar[bool] = False

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.handed_over: str | None = None
        self.proposer: GraphProposer | None = None
        self._start_up: StartUp | None = None
        self.start_up_seconds = 0.0  # packing weights, checking and capturing
        self._cache: Any = None  # the one that the proposer points into
        self._has_captured = self._has_served = self._was_reloaded = False

    def load_draft_model(self, target_model: torch.nn.Module, target_attn_layer_names: set[str]) -> Any:
        load = partial(super().load_draft_model, target_attn_layer_names=target_attn_layer_names)
        return load(target_model) if self.method == "draft_model" else load_beside(target_model, load, self.vllm_config)

    def load_model(self, target_model: torch.nn.Module) -> None:
        super().load_model(target_model)
        if reason := self.handover_reason():
            self._hand_over(reason)
            return
        start = time.perf_counter()
        self.head, self._addresses = self.create_head(), addresses(self.model)
        self.start_up_seconds += time.perf_counter() - start
        self.model.refresh_derived_weights = self._on_reload  # vLLM calls it once the target's weights are replaced
        if self.setting_without_graphs:
            logger.info("graph-proposer drafts eagerly, with no graphs, because of %s.", self.setting_without_graphs)
        else:
            self.prepare_backends()

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        # A new cache follows. The graphs point into the old one, and any view of it would keep all of it allocated.
        self.proposer = self._start_up = self._cache = None
        self._has_captured = False

    def capture(self) -> None:
        if self._has_captured:
            self.proposer = None
        self._has_captured = True
        if self.proposer is None:
            self._set_up()
        elif not self.setting_without_graphs:
            self._capture_graphs(self.proposer)
        # Stock's pass ingests a deep draft's prompts, and on CUDA it has piecewise graphs for that.
        ingests = self.device.type == "cuda" and self.proposer and self.proposer.dispatcher.needs_prefill
        if self.proposer is None or self.also_capture_stock or ingests:
            super().capture()

    @torch.inference_mode()
    def propose(self, *args: Any, **kwargs: Any) -> Any:
        # The memory profile runs before there is a cache. The stock pass bounds what our ingestion needs.
        step = Step(*args, **kwargs)
        proposer = None if step.skip_attn_for_dummy_run else self._current_proposer(step)
        if proposer is None:
            if step.is_profile and not self.handed_over:
                self.reserve_for_gathering()
            return self.stock_propose(*args, **kwargs)
        inputs = step.input_batch
        if step.dummy_run:  # its rows name stale block tables, and nobody reads its drafts
            return self.draft_tokens[: inputs.num_reqs]
        self.counts.log_if_due()
        if self.supports_mm_inputs and step.mm_inputs and len(step.mm_inputs[0]):  # the round embeds only token ids
            self.counts.fallback(Fallback.MULTIMODAL)
            return self.stock_propose(*args, **kwargs)

        dispatcher, wanted = proposer.dispatcher, step.num_speculative_tokens
        if dispatcher.head.sampler:
            self._copy_request_inputs(inputs.num_reqs, inputs.idx_mapping, step.temperature, step.seeds)
        layer, contexts = self.attentions[0].layer_name, self.host_context_lens(inputs)
        batch = step.batch(layer, self._pages, contexts, with_states=bool(dispatcher.head.shift))
        prefill = partial(self._stock_prefill, step)
        # Stock's prefill goes through vLLM's attention layers, which call the connector themselves.
        stock_ingests = dispatcher.needs_prefill and (wanted == 0 or not batch.progress.all_decode)
        with nullcontext() if stock_ingests else self.connector_hooks(step):
            return proposer.propose(batch, num_drafts=wanted, prefill=prefill)

    def stock_propose(self, *args: Any, **kwargs: Any) -> Any:
        return super().propose(*args, **kwargs)

    def shutdown(self) -> None:
        self.proposer = self._start_up = self._cache = None
        if hasattr(self, "head"):  # the model may outlive the runner, and the hook would keep us with it
            self.model.__dict__.pop("refresh_derived_weights", None)
        self.counts.drafting_on("", "", "")
        self.counts.serving_with([])
        super().shutdown()

    def _stock_prefill(self, step: Step) -> None:
        self.stock_propose(**step._replace(num_speculative_tokens=0)._asdict())

    def _current_proposer(self, step: Step) -> GraphProposer | None:
        """None once handed over. Built on first use, because vLLM allocates the cache after its last set-up call."""
        if self._was_reloaded:
            with gpu_sync_allowed():
                self._follow_reload()
        if self.proposer is not None and not lies_within(self.attentions[0].kv_cache, self._cache):
            self.proposer = None
        self._has_served |= not step.dummy_run
        if self.proposer is None and not self.handed_over:
            with gpu_sync_allowed():
                self._set_up()
        return self.proposer

    @torch.inference_mode()
    def _set_up(self) -> None:
        self._start_up = None
        if self.handed_over:
            return
        start, self._cache = time.perf_counter(), self.attentions[0].kv_cache
        groups = {group.kv_cache_group_id: group for groups in self.attn_groups for group in groups}
        if len(groups) > 1:
            self._hand_over("draft layers in several KV cache groups")
            return
        readers = [reader for attention in self.attentions if (reader := self.create_reader(attention))]
        if len(readers) == len(self.attentions):
            self._pages = Pages(self.block_tables, groups.popitem()[1], readers[0].block_size)
        if len(readers) < len(self.attentions) or not self._pages.is_known:
            self._hand_over("this KV cache layout")
            return
        self.max_blocks = self._pages.max_blocks
        # On CUDA vLLM maps the cache after capture. And a connector may write any block of a live request.
        in_transfer = self._has_served and self.vllm_config.kv_transfer_config is not None
        self._start_up = StartUp(self, readers, has_blocks=self.device.type != "cuda" and not in_transfer)
        self.proposer = self._start_up.eager()
        self.start_up_seconds += time.perf_counter() - start
        if self.proposer is None:
            self.handed_over = "a draft that fails the self-check"
            self.counts.drafting_on("stock", "self_check", "failed")
            self.counts.serving_with([])
        elif self._has_captured and not self.setting_without_graphs:
            self._capture_graphs(self.proposer)
        else:
            self._start_up.publish(self.proposer)

    @torch.inference_mode()
    def _capture_graphs(self, proposer: GraphProposer) -> None:
        assert self._start_up is not None
        start = time.perf_counter()
        self.proposer = self._start_up.graphs(proposer)
        self._start_up.publish(self.proposer)
        self.start_up_seconds += time.perf_counter() - start
        buckets, seconds = self.proposer.dispatcher.buckets, self.start_up_seconds
        logger.info("graph-proposer captured buckets %s on %s in %.1f s.", buckets, self.backend_name, seconds)

    def _on_reload(self) -> None:
        self._was_reloaded = True  # not acted on now: after a sleep, the cache may not be back yet

    def _follow_reload(self) -> None:
        self._was_reloaded = False
        # A graph that reads the parameters in place sees their new values as it is.
        moved = addresses(self.model) != self._addresses or has_stale_copy(self.head.weights, self.borrow_weights())
        if not self.handed_over and on_any_rank(moved or self.head.operators.copies_weights):
            logger.info("graph-proposer sets the draft up again, for the reloaded weights.")
            self.proposer = self._start_up = None
            self.head, self._addresses = self.create_head(), addresses(self.model)

    def _hand_over(self, reason: str) -> None:
        announce_handover(reason, self.method, strict=self.options.strict)
        self.handed_over = reason
        self.counts.drafting_on("stock", reason, "not_run")


class GraphEagle3Speculator(GraphSpeculator, EagleSpeculator):
    """For both generations of EAGLE, as stock's is."""


class GraphMtpSpeculator(GraphSpeculator, MTPSpeculator):
    pass


class GraphDraftModelSpeculator(GraphSpeculator, StandaloneARSpeculator):
    pass
