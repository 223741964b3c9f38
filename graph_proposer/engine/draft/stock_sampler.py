"""Stock's own pick of a draft, for a round that must leave vLLM more than tokens.

It stores the logits of probabilistic drafts. Under adaptive verification it also says how likely each draft is to be
accepted.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from graph_proposer.engine.draft.context import forward_context
from graph_proposer.engine.patches import Patch
from graph_proposer.engine.platforms.default import VllmPlatform
from graph_proposer.engine.step import arguments_of
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.picks import GreedyPicks
from graph_proposer.selfcheck.rounding import Error
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import Sampler


class StockSampler(Sampler):
    """Its part in the self-check suits greedy drafts. `sampling.py` replaces that for probabilistic ones."""

    def __init__(self, speculator: Any, platform: VllmPlatform, reference_logits: Layer) -> None:
        self._speculator = speculator
        self._reference_logits = reference_logits
        self._call = platform.whole(self._sample, (), speculator.draft_tokens)
        # Each step's number is a tensor of its own, because kernels expect an aligned pointer.
        self._steps = [
            step.clone() for step in torch.arange(speculator.num_speculative_steps, device=speculator.device)
        ]

    def take_requests(self, step: TargetStep) -> None:
        arguments = arguments_of(step)
        copy_inputs = Patch.COPY_REQUEST_INPUTS.get(self._speculator)
        copy_inputs(step.num_reqs, arguments["input_batch"].idx_mapping, arguments["temperature"], arguments["seeds"])

    def sample(self, states: Tensor, positions: Tensor, step: int) -> Tensor:
        return self._call(states, positions.contiguous(), self._steps[step])

    def _sample(self, states: Tensor, positions: Tensor, step: Tensor) -> Tensor:
        owner = self._speculator
        requests = owner.idx_mapping[: len(states)], owner.temperature, owner.seeds  # padded rows map to -1
        with forward_context(owner.vllm_config, len(states)):
            tokens: Tensor = owner.sample_draft(states[:, 0], positions[:, 0], *requests, step, owner.draft_logits)
        return tokens[:, None]

    def made_up_requests(self) -> AbstractContextManager[object]:
        self._speculator.idx_mapping.fill_(-1)  # rows of no request store nothing. Each real step copies it anew
        return nullcontext()

    def errors(self, batch: Batch, found: RoundOutputs, tolerance: float) -> Iterator[Error]:
        return GreedyPicks(self._reference_logits).errors(batch, found, tolerance)
