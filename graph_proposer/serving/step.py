"""One step as vLLM hands it to a speculator."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.round.attention.state import Progress
from graph_proposer.round.batch import Batch
from graph_proposer.engine.cache import DraftCache


class Step(NamedTuple):
    """The arguments of `propose`, under vLLM's names."""

    input_batch: Any
    attn_metadata: dict[str, Any]
    slot_mappings: dict[str, Tensor]
    last_hidden_states: Tensor  # [num_tokens_padded, hidden], as is each of aux_hidden_states
    aux_hidden_states: list[Tensor] | None
    num_sampled: Tensor  # [num_reqs]; 0 in an unfinished prefill
    num_rejected: Tensor  # [num_reqs]
    last_sampled: Tensor  # [max_num_reqs, 1], by request slot
    next_prefill_tokens: Tensor  # [1, max_num_reqs], by request slot
    temperature: Tensor  # [max_num_reqs], by request slot, as is `seeds`
    seeds: Tensor
    dp_sync_state: Any = None
    dummy_run: bool = False
    skip_attn_for_dummy_run: bool = False
    mm_inputs: tuple[list[Tensor], Tensor] | None = None  # embeddings, and which tokens they stand for
    is_profile: bool = False
    num_speculative_tokens: int | None = None

    @property
    def has_embeddings(self) -> bool:
        """Of images or other media. vLLM passes them only to a draft that takes them."""
        return self.mm_inputs is not None and len(self.mm_inputs[0]) > 0

    def batch(self, cache: DraftCache, context_lens: NDArray[np.int32], *, with_states: bool) -> Batch:
        inputs = self.input_batch
        num_reqs, num_tokens = inputs.num_reqs, inputs.num_tokens
        next_tokens = self.last_sampled.view(-1)[inputs.idx_mapping]
        if inputs.has_prefill:
            next_tokens = torch.where(
                self.num_sampled > 0, next_tokens, self.next_prefill_tokens[0, inputs.idx_mapping]
            )
        states = (self.aux_hidden_states or [self.last_hidden_states]) if with_states else []
        return Batch(
            states=[part[:num_tokens] for part in states],
            token_ids=inputs.input_ids[:num_tokens],
            positions=inputs.positions[:num_tokens],
            slots=self.slot_mappings[cache.attentions[0].layer_name][:num_tokens],
            query_starts=inputs.query_start_loc[:num_reqs],
            query_ends=inputs.query_start_loc[1 : num_reqs + 1],
            seq_lens=inputs.seq_lens[:num_reqs],
            num_rejected=self.num_rejected,
            next_tokens=next_tokens,
            block_table=cache.block_table(num_reqs),
            progress=Progress(
                inputs.num_scheduled_tokens, context_lens, inputs.prefill_len_np, inputs.decode_graph_eligible
            ),
        )
