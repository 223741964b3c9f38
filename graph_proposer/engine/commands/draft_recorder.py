"""Under `tune`, a worker drafts after every token and keeps the drafts, while vLLM schedules none of them.

A round can begin at any token, and where it does depends on the setting. So these drafts give the rounds of every k.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.engine.commands.variant import Runs, Variant
from graph_proposer.engine.step import by_name, read_step

# A draft that the scheduler is never given. A -1 is still scheduled, and costs the target a row.
_UNVERIFIED = -2


class DraftRecorder:
    def __init__(self, runner: Any, variants: Sequence[Variant]) -> None:
        """With no variants, it records the speculator's own drafts."""
        self._speculator = runner.speculator
        self._lengths = runner.req_states.total_len.gpu
        self._k = runner.num_speculative_steps
        self._variants = variants
        # By request, and by the length of its text: [variants, k].
        self._drafts: dict[str, dict[int, NDArray[np.int32]]] = defaultdict(dict)

    @torch.inference_mode()
    def record(self, propose: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        arguments = by_name(args, kwargs) | {"num_speculative_tokens": self._k}
        if any(variant.shortest_match for variant in self._variants):
            drafts = self._of_each_variant(propose, arguments)
        else:
            drafts = propose(**_greedy(arguments))[:, None]

        batch = arguments["input_batch"]
        lengths = self._lengths[batch.idx_mapping].tolist()
        on_host = drafts.to("cpu", torch.int32, copy=True).numpy()
        for row, num_sampled in enumerate(arguments["num_sampled"][: batch.num_reqs].tolist()):
            if num_sampled:  # or else its prompt is not all in yet
                self._drafts[batch.req_ids[row]][lengths[row]] = on_host[row]

    def take_runs(self, request_id: str, prompt_length: int, answer: Sequence[int]) -> list[Runs]:
        """Returns those of each variant."""
        by_length = self._drafts.pop(request_id, {})
        right = np.zeros((len(self._variants) or 1, max(0, len(answer) - 1)), np.int32)
        verified = np.full_like(right, self._k)
        for position in range(1, len(answer)):
            if (drafts := by_length.get(prompt_length + position)) is not None:
                following = answer[position : position + self._k]
                right[:, position - 1] = (drafts[:, : len(following)] == following).cumprod(1).sum(1)
                verified[:, position - 1] = (drafts != _UNVERIFIED).sum(1)
        return list(map(Runs, right.tolist(), verified.tolist()))

    def _of_each_variant(self, propose: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        """Returns [num_reqs, variants, k]. The head runs once, and the engine's own lookup once for each variant."""
        proposer = self._speculator.proposer
        lookup, proposer.lookup = proposer.lookup, None
        try:
            of_the_head = propose(**_greedy(arguments))
        finally:
            proposer.lookup = lookup
        step = read_step((), arguments, self._speculator.platform.settings)
        own_search = lookup.search
        drafts = of_the_head.new_full((step.num_reqs, len(self._variants), self._k), -1)
        for index, (head_steps, shortest_match) in enumerate(self._variants):
            if shortest_match is None:
                drafts[:, index, :head_steps] = of_the_head[:, :head_steps]
            else:
                lookup.search = own_search._replace(shortest=shortest_match)
                drafts[:, index], _ = lookup.improve(step._replace(num_drafts=head_steps), of_the_head)
                if (lengths := own_search.num_to_verify) is not None:
                    is_cut = torch.arange(self._k) >= lengths[arguments["input_batch"].idx_mapping, None]
                    drafts[:, index].masked_fill_(is_cut, _UNVERIFIED)
        lookup.search = own_search
        return drafts


def _greedy(arguments: dict[str, Any]) -> dict[str, Any]:
    """A sampled draft equals the answer's token far less often than it would be accepted. A greedy one is as often."""
    return arguments | {"temperature": torch.zeros_like(arguments["temperature"])}
