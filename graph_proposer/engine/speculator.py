"""The class that vLLM builds in each worker. It passes vLLM's calls on to the life cycle.

Stock's speculator for the same draft lies underneath: it loads the draft, owns its cache, and drafts whatever our round
does not serve.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from graph_proposer.round.derived import WeightWatch
from graph_proposer.serving.report.advice import AcceptanceWatch
from graph_proposer.serving.lookup.drafter import Lookup
from graph_proposer.engine.stock import Stock
from graph_proposer.engine.config.stock_class import stock_config_class
from graph_proposer.serving.lifecycle import Lifecycle
from graph_proposer.engine.loading import load_draft
from graph_proposer.engine.platforms import platform_class
from graph_proposer.engine.ranks import tensor_parallel_ranks
from graph_proposer.engine.draft.shortlist import Shortlist, listed_ids
from graph_proposer.serving.setup import StartUp
from graph_proposer.serving.step import Step
from graph_proposer.engine.loading.target_guard import TargetGuard


class GraphSpeculator(BaseSpeculator):
    """In its methods, `super()` is stock's speculator, such as EagleSpeculator or AscendMTPSpeculator."""

    def __new__(cls, vllm_config: Any, device: torch.device, req_states: Any) -> "GraphSpeculator":
        """vLLM takes one class name from us, while the class to extend depends on the draft and the platform."""
        name = stock_config_class(vllm_config.speculative_config).speculator_class
        return object.__new__(_extending(platform_class().stock_speculator(name)))

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        self.stock = Stock(self, super().propose, super().capture)
        self.start_up = StartUp(self.stock)
        self.platform, self.status = self.start_up.platform, self.start_up.status
        self.counts = self.status.counts
        self.acceptance = AcceptanceWatch(self.max_num_reqs, device)
        self.lifecycle = Lifecycle(self.start_up, self.start_up.stock_drafter, gpu_sync_allowed)
        shortest = self.start_up.options.lookup
        self.lookup = Lookup(self, req_states, shortest, self.status) if shortest else None
        self.shortlist: Shortlist | None = None
        self._listed = listed_ids(self.start_up.options.shortlist, vllm_config)  # before any weights load

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: set[str]) -> Any:
        load = partial(super().load_draft_model, target_attn_layer_names=target_attn_layer_names)
        return load_draft(target_model, load, self.vllm_config)

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        TargetGuard(self.model, target_model)
        watch = WeightWatch(self.model, target_model)  # the draft may read the target's layers too
        watch.wrap(self.model, "refresh_derived_weights")  # vLLM calls it once it has replaced the target's weights
        if self._listed:
            self.shortlist = Shortlist(self, target_model, self._listed, tensor_parallel_ranks())
        self.lifecycle.load(self.shortlist.following(watch.take_change) if self.shortlist else watch.take_change)
        if self.lookup:
            self.lookup.load()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if self.lookup:
            self.lookup.add_request(req_index, new_req_data)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        if self.lookup:  # so that a server which now falls idle has counted its last steps
            self.lookup.count_what_has_arrived()

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        self.lifecycle.forget_cache()

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self.platform.when_graphs_are_released(self.lifecycle.release_graphs)

    def capture(self) -> None:
        with self.platform.drafting():
            self.lifecycle.capture()

    def prepare_propose(self, input_batch: Any, num_sampled: Tensor, *args: Any, **kwargs: Any) -> None:
        super().prepare_propose(input_batch, num_sampled, *args, **kwargs)
        self.acceptance.look_at(input_batch.num_draft_tokens_per_req, num_sampled)

    @torch.inference_mode()
    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        step = Step(*args, **kwargs)
        self.status.log_if_due()
        with self.platform.drafting():
            drafts = self.lifecycle.prepare(step).propose(step)
        return self.lookup.improve(step, drafts) if self.lookup else drafts

    def shutdown(self) -> None:
        self.lifecycle.shut_down()
        self.status.stopped()
        super().shutdown()


@cache
def _extending(stock: type) -> type[GraphSpeculator]:
    return type(f"Graph{stock.__name__}", (GraphSpeculator, stock), {})
