"""The class that vLLM builds in each worker. It passes vLLM's calls on to the Proposer.

It extends the class that stock would build for the same draft, which loads the draft and owns its cache.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from graph_proposer.engine.config.stock_class import stock_config_class
from graph_proposer.engine.head_steps import ShortHead, with_speculative_config
from graph_proposer.engine.loading import load_draft
from graph_proposer.engine.meta.judge import refuse_misfitting_tensors
from graph_proposer.engine.metrics import create_counts
from graph_proposer.engine.patches import Patch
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
        self._short_head = ShortHead(self, vllm_config)
        self._short_head.build_stock(partial(super().__init__, device=device))
        self._req_states = req_states
        # Stock may have changed the parallel settings for its draft, and those count. The k that counts is the user's.
        settings = read_settings(with_speculative_config(self.vllm_config, vllm_config.speculative_config))
        self.platform = platform_class()(self, settings)
        shortened = self._short_head.drafting()
        propose, capture = shortened(super().propose), shortened(super().capture)
        self.stock = VllmDraft(self, self.platform, req_states, propose=propose, capture=capture)
        Patch.FORGET_HISTORY.set(_forget_history)
        counts = create_counts(self.vllm_config, self.platform.ranks.rank)
        self.proposer = Proposer(self.platform.settings, self.stock, self.platform, counts)

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: set[str]) -> Any:
        load = partial(super().load_draft_model, target_attn_layer_names=target_attn_layer_names)
        with self.platform.loading():
            draft = load_draft(target_model, load, self.vllm_config)
        self.platform.mend_draft(draft)
        return draft

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self._short_head.check_draft()
        self.stock.follow(target_model)
        self.proposer.load()

    def set_attn(self, *args: Any, **kwargs: Any) -> None:
        super().set_attn(*args, **kwargs)
        self.proposer.forget_cache()

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        self._short_head.shorten_graphs()
        self.platform.when_graphs_are_released(self.proposer.lifecycle.release_graphs)

    def capture(self) -> None:
        with self.platform.drafting():
            self.proposer.capture()

    def reset_state(self) -> None:
        super().reset_state()
        self.proposer.end_warm_up()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        max_length = min(int(self._req_states.max_seq_len[req_index]), self.max_model_len)
        self.proposer.add_request(read_new_request(req_index, new_req_data, max_length))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        self.proposer.requests_finished({each: self._req_states.req_id_to_index.get(each) for each in finished_req_ids})

    def observe_verification(self, *args: Any, **kwargs: Any) -> None:
        """Stock would fit the head's confidences to drafts that are not the head's. Lookup corrects them itself."""
        if not self.proposer.lookup:
            super().observe_verification(*args, **kwargs)

    def prepare_propose(self, input_batch: Any, num_sampled: Tensor, *args: Any, **kwargs: Any) -> None:
        super().prepare_propose(input_batch, num_sampled, *args, **kwargs)
        self.proposer.observe_verification(verified_drafts(input_batch), num_sampled)

    @torch.inference_mode()
    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.platform.drafting():
            return self.proposer.propose(read_step(args, kwargs, self.platform.settings))

    def shutdown(self) -> None:
        self.proposer.shut_down()
        super().shutdown()


def _forget_history(worker: Any) -> None:
    """This is what `llm.collective_rpc("graph_proposer_forget_history")` calls."""
    if speculator := worker.model_runner.speculator:  # in a pipeline, only the last stage has one
        speculator.proposer.forget_history()


@cache
def _extending(stock: type) -> type[GraphSpeculator]:
    return type(f"Graph{stock.__name__}", (GraphSpeculator, stock), {})
