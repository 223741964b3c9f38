"""The class that vLLM builds in each worker. It passes vLLM's calls on to the Proposer.

It extends the class that stock would build for the same draft, which loads the draft and owns its cache.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from graph_proposer.engine.config.stock_class import stock_config_class
from graph_proposer.engine.loading import load_draft
from graph_proposer.engine.meta.judge import refuse_misfitting_tensors
from graph_proposer.engine.metrics import create_counts
from graph_proposer.engine.platforms import platform_class
from graph_proposer.engine.settings import read_settings
from graph_proposer.engine.step import read_new_request, read_step, verified_drafts
from graph_proposer.engine.stock import VllmDraft
from graph_proposer.serving.proposer import Proposer


class GraphSpeculator(BaseSpeculator):
    """In its methods, `super()` is stock's speculator, such as EagleSpeculator or AscendMTPSpeculator."""

    def __new__(cls, vllm_config: Any, device: torch.device, req_states: Any) -> "GraphSpeculator":
        """vLLM takes one class name from us, while the class to extend depends on the draft and the platform."""
        name = stock_config_class(vllm_config.speculative_config).speculator_class
        return object.__new__(_extending(platform_class().stock_speculator(name)))

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        refuse_misfitting_tensors(vllm_config)
        super().__init__(vllm_config, device)
        self._req_states = req_states
        self.platform = platform_class()(self, read_settings(self.vllm_config))
        self.stock = VllmDraft(self, self.platform, req_states, propose=super().propose, capture=super().capture)
        counts = create_counts(self.vllm_config, self.platform.ranks.rank)
        self.proposer = Proposer(self.platform.settings, self.stock, self.platform, counts)

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: set[str]) -> Any:
        load = partial(super().load_draft_model, target_attn_layer_names=target_attn_layer_names)
        with self.platform.loading():
            return load_draft(target_model, load, self.vllm_config)

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self.stock.follow(target_model)
        self.proposer.load()

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        self.proposer.forget_cache()

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self.platform.when_graphs_are_released(self.proposer.lifecycle.release_graphs)

    def capture(self) -> None:
        with self.platform.drafting():
            self.proposer.capture()

    def reset_state(self) -> None:
        super().reset_state()
        self.proposer.end_warm_up()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        max_length = min(self._req_states.max_seq_len[req_index], self.max_model_len)
        self.proposer.add_request(read_new_request(req_index, new_req_data, max_length))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        self.proposer.requests_finished()

    def prepare_propose(self, input_batch: Any, num_sampled: Tensor, *args: Any, **kwargs: Any) -> None:
        super().prepare_propose(input_batch, num_sampled, *args, **kwargs)
        self.proposer.observe_verification(verified_drafts(input_batch), num_sampled)

    @torch.inference_mode()
    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.platform.drafting():
            return self.proposer.propose(read_step(args, kwargs, k=self.num_speculative_steps))

    def shutdown(self) -> None:
        self.proposer.shut_down()
        super().shutdown()


@cache
def _extending(stock: type) -> type[GraphSpeculator]:
    return type(f"Graph{stock.__name__}", (GraphSpeculator, stock), {})
