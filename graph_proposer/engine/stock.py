"""vLLM's own speculator, as the StockDraft that `serving/` asks for."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.utils.torch_utils import async_tensor_h2d

from graph_proposer.engine.draft.module import VllmModule, architecture_of
from graph_proposer.engine.draft.shortlist import Shortlist, listed_ids
from graph_proposer.engine.handover import reason_in_draft
from graph_proposer.engine.loading.target_guard import TargetGuard
from graph_proposer.engine.loading.weight_watch import WeightWatch
from graph_proposer.engine.patches import Patch
from graph_proposer.engine.platforms.default import VllmPlatform, needs_stocks_sampler
from graph_proposer.engine.step import arguments_of, verified_drafts
from graph_proposer.engine.stock_graphs import VllmGraphs
from graph_proposer.reasons import HandOver
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import Confidences, StepRequests, StockDraft, StoredLogits, Texts


class VllmDraft(StockDraft):
    graphs: VllmGraphs

    def __init__(
        self,
        speculator: Any,
        platform: VllmPlatform,
        req_states: Any,
        *,
        propose: Callable[..., Tensor],
        capture: Callable[[], None],
    ) -> None:
        """`propose` and `capture` are stock's own methods, which ours override on `speculator`."""
        self._speculator = speculator
        self._platform = platform
        self.own_propose = propose
        self.device = speculator.device
        self.graphs = VllmGraphs(speculator, platform, capture)
        model_config = speculator.vllm_config.model_config
        self.texts = Texts(
            tokens=req_states.all_token_ids.gpu,
            lengths=req_states.total_len.gpu,
            vocab_size=req_states.vocab_size,
            has_placeholders=model_config.supports_multimodal_inputs or model_config.enable_prompt_embeds,
        )
        self.shortlist: Shortlist | None = None
        # The file is read now, so that a bad one stops the engine before any weights load.
        self._listed_ids = listed_ids(platform.settings.options.shortlist, speculator.vllm_config)

    def follow(self, target: nn.Module) -> None:
        """Call it once the draft has loaded. From then on, updates of either model are noticed."""
        draft = self._speculator.model
        TargetGuard(draft, target)
        self._weights = WeightWatch(target, draft)
        if self._listed_ids:
            self.shortlist = Shortlist(self._speculator, self._platform, target, self._listed_ids)

    @property
    def max_model_len(self) -> int:
        return int(self._speculator.max_model_len)

    @property
    def takes_media(self) -> bool:
        return bool(self._speculator.supports_mm_inputs)

    def module(self) -> VllmModule | HandOver:
        architecture = architecture_of(self._speculator.model)
        if architecture is None:
            return HandOver.ARCHITECTURE
        module = VllmModule(self._speculator, self._platform, architecture, self.shortlist)
        reason = reason_in_draft(module.model, module.layers, self._speculator.vllm_config)
        return reason or self._platform.reason_in_draft(module.layers, architecture.unsharded) or module

    def take_weight_change(self) -> bool:
        if not self._weights.take_change():
            return False
        for layer in self._speculator.model.modules():
            self._platform.note_new_values(layer)
        if self.shortlist:  # whoever drafts, and before the round's copies of its rows
            with self.syncing():
                self.shortlist.refresh()
        return True

    def propose(self, step: TargetStep) -> Tensor:
        self.graphs.start_round()
        return self.own_propose(**arguments_of(step))

    def ingest(self, step: TargetStep) -> None:
        self.own_propose(**{**arguments_of(step), "num_speculative_tokens": 0})

    def idle(self, step: TargetStep) -> Tensor:
        if needs_stocks_sampler(self._speculator):
            self._speculator.idx_mapping.fill_(-1)
        drafts: Tensor = self._speculator.draft_tokens[: step.num_reqs]
        return drafts

    def last_states(self, step: TargetStep) -> Tensor | None:
        states: Tensor | None = getattr(self._speculator, "hidden_states", None)
        return None if states is None else states[: step.num_reqs]

    def requests_of(self, step: TargetStep) -> StepRequests:
        arguments = arguments_of(step)
        input_batch = arguments["input_batch"]
        return StepRequests(
            slots=input_batch.idx_mapping,
            slots_on_host=input_batch.idx_mapping_np[: step.num_reqs],
            num_sampled=arguments["num_sampled"],
            num_rejected=arguments["num_rejected"],
            verified_drafts=verified_drafts(input_batch),
            temperature=arguments["temperature"],
            max_lengths=input_batch.num_computed_tokens_np + input_batch.num_scheduled_tokens + 1,
        )

    def stored_logits(self) -> StoredLogits | None:
        speculator = self._speculator
        if (stored := speculator.draft_logits) is None:
            return None
        # A draft that rewrites only some columns would leave the others in place, and a watermark lives in the drafts.
        _, fill_value = speculator.draft_logits_spec(speculator.vllm_config)
        may_be_replaced = fill_value == 0 and speculator.draft_watermarker is None
        return StoredLogits(stored.values, stored.row_mapping, may_be_replaced)

    def confidences(self) -> Confidences | None:
        speculator = self._speculator
        if not speculator.enable_adaptive_verification:
            return None
        return Confidences(Patch.CONFIDENCES.get(speculator), are_trained=speculator.acceptance_estimator is None)

    def copy_to_device(self, values: NDArray[np.integer], out: Tensor) -> None:
        async_tensor_h2d(values, out=out)

    def syncing(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = gpu_sync_allowed()
        return context
