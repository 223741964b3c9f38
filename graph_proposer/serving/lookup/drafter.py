"""Lookup on top of whoever drafts. kernels/lookup.py has the rule.

The drafter runs first and as ever, since its cache must stay up to date. It never learns that a draft was replaced:
the next round feeds it the tokens that the target accepted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from graph_proposer.checkpoint.report import cause
from graph_proposer.kernels.lookup import Rows, Search, look_up
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.selfcheck.lookup import check_lookup
from graph_proposer.serving.lookup.tally import LookupTally
from graph_proposer.serving.report.status import Status
from graph_proposer.serving.step import Step


class Lookup:
    def __init__(self, speculator: Any, requests: Any, shortest: int, status: Status) -> None:
        """`requests` is vLLM's RequestState. It appends a step's tokens on the device, just before `propose`."""
        self._speculator, self._status, self._k = speculator, status, speculator.num_speculative_steps
        tokens, model = requests.all_token_ids.gpu, speculator.vllm_config.model_config
        has_placeholders = model.supports_multimodal_inputs or model.enable_prompt_embeds
        barred = torch.zeros_like(tokens, dtype=torch.int8) if has_placeholders else None
        self.search = Search(tokens, requests.total_len.gpu, barred, shortest, requests.vocab_size, False, None, None)
        if (self.search.depth + 1) * tokens.shape[1] >= 2**31:  # a match's score is int32
            limit = (2**31 - 1) // (self.search.depth + 1)
            raise ValueError(f"With speculator_options.lookup, max_model_len is at most {limit}.")
        self._barred_slots: set[int] = set()
        self._requests = requests
        self._replaced_at = tokens.new_zeros(len(tokens))
        self._nothing_replaced = torch.zeros(len(tokens), dtype=torch.int32, device="cpu")
        is_async = bool(speculator.vllm_config.scheduler_config.async_scheduling)
        self._tally = LookupTally(len(tokens), speculator.device, async_scheduling=is_async)
        self.look_up: Callable[[Search, Rows], None] = look_up

    def load(self) -> None:
        """Once the draft has loaded, and vLLM has made room for its logits."""
        speculator = self._speculator
        if (stored := speculator.draft_logits) is not None:
            # A draft that rewrites only some columns would leave ours in place, and a watermark lives in the drafts.
            is_sparse = speculator.draft_logits_spec(speculator.vllm_config)[1] != 0
            vocab_size = min(self.search.vocab_size, stored.values.shape[2])
            if is_sparse or speculator.draft_watermarker is not None:
                self.search = self.search._replace(greedy_only=True)
            else:
                self.search = self.search._replace(
                    logits=stored.values, logit_rows=stored.row_mapping, vocab_size=vocab_size
                )
        if speculator.platform.device.is_accelerator:
            self._try_triton()

    def add_request(self, slot: int, request: Any) -> None:
        self._tally.add_request(slot, min(self._requests.max_seq_len[slot], self._speculator.max_model_len))
        if self.search.barred is None:
            return
        if slot in self._barred_slots:
            self._barred_slots.remove(slot)
            self.search.barred[slot].zero_()
        if (ends := barred_ends(request, self._k)).any():
            self._barred_slots.add(slot)
            async_tensor_h2d(ends, out=self.search.barred[slot, : len(ends)])

    def improve(self, step: Step, drafts: Tensor) -> Tensor:
        """Replaces rows of `drafts` [num_reqs, k] in place."""
        inputs, steps = step.input_batch, step.num_speculative_tokens
        if step.dummy_run:
            return drafts
        replaced_at = self._nothing_replaced[: inputs.num_reqs]
        if steps != 0:
            longest = int((inputs.num_computed_tokens_np + inputs.num_scheduled_tokens).max()) + 1
            replaced_at = self._replaced_at[: inputs.num_reqs]
            rows = Rows(inputs.idx_mapping, step.num_sampled, step.temperature, longest, drafts[:, :steps], replaced_at)
            self.look_up(self.search, rows)
        num_verified = inputs.num_draft_tokens_per_req
        verified = np.zeros(inputs.num_reqs, np.bool_) if num_verified is None else num_verified[: inputs.num_reqs] > 0
        self._tally.note_step(inputs.idx_mapping_np[: inputs.num_reqs], verified, replaced_at)
        self.count_what_has_arrived()
        return drafts

    def count_what_has_arrived(self) -> None:
        if count := self._tally.take():
            self._status.counts.lookup_rows(count)

    def _try_triton(self) -> None:
        """Ranks need not agree on this: both ways give the same drafts."""
        try:
            from graph_proposer.kernels import triton_lookup

            check_lookup(triton_lookup.look_up, self.search)
        except Exception as error:  # a compiler may raise anything
            because = f"lookup's Triton kernels failed: {cause(error)}"
            self._status.step_down_for_good(StepDown("kernels", "plain torch for lookup", because))
        else:
            self.look_up = triton_lookup.look_up


def barred_ends(request: Any, k: int) -> NDArray[np.int8]:
    """[prompt length]: 1 where one of the next k tokens only holds the place of an image or an embedding."""
    is_placeholder = np.zeros(len(request.prefill_token_ids), np.int8)
    if request.prompt_is_token_ids is not None:
        is_placeholder[: len(request.prompt_is_token_ids)] = np.logical_not(request.prompt_is_token_ids)
    elif request.prompt_embeds is not None:
        is_placeholder[: len(request.prompt_embeds)] = 1
    for place in (feature.mm_position for feature in request.mm_features or ()):
        is_placeholder[place.offset : place.offset + place.length] = 1
    ends = is_placeholder.copy()
    for ahead in range(1, k):
        ends[:-ahead] |= is_placeholder[ahead:]
    return ends
