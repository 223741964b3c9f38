"""Runs the target once on some prompts, and plays it back in later engines.

A greedy answer does not depend on the drafts, and nothing reads the target's states past a rejected draft. So an engine
that is given the recorded states counts the same steps and drafts, in a small part of the time.
"""

from typing import Any

import torch
from torch import Tensor


class RecordedTarget:
    def __init__(self) -> None:
        # By prompt. Each has a row for each position.
        self._states: dict[tuple[int, ...], Tensor] = {}  # those of the layers that the head reads
        self._next_tokens: dict[tuple[int, ...], Tensor] = {}

    def record(self, worker: Any) -> None:
        """It needs an eager engine with the head and no prefix cache. A later step overwrites a rejected position."""
        model, spans = worker.model_runner.model, _follow(worker.model_runner)
        forward = model.forward

        def recording(**inputs: Any) -> Any:
            hidden, layers = forward(**inputs)
            for prompt, rows in spans:
                states = torch.stack([each[rows] for each in layers], 1)
                if prompt not in self._states:
                    self._states[prompt] = states.new_zeros(worker.model_config.max_model_len, *states.shape[1:])
                self._states[prompt][inputs["positions"][rows]] = states
            return hidden, layers

        model.forward = recording

    def keep_answer(self, prompt: list[int], answer: list[int]) -> None:
        self._next_tokens[tuple(prompt)] = torch.tensor([*prompt[1:], *answer])

    def play_back(self, worker: Any) -> None:
        """The last hidden state then carries only the token that the target chose."""
        runner = worker.model_runner
        spans, like = _follow(runner), next(iter(self._states.values()))

        def forward(positions: Tensor, **_: Any) -> Any:
            hidden, states = (
                like.new_zeros(len(positions), like.shape[2]),
                like.new_zeros(len(positions), *like.shape[1:]),
            )
            for prompt, rows in spans:
                at = positions[rows].clamp(max=len(self._next_tokens[prompt]) - 1)
                hidden[rows, 0] = self._next_tokens[prompt][at].float()
                states[rows] = self._states[prompt][at]
            return (hidden, list(states.unbind(1))) if runner.use_aux_hidden_state_outputs else hidden

        def compute_logits(hidden: Tensor) -> Tensor:
            return hidden.new_zeros(len(hidden), runner.vocab_size).scatter_(1, hidden[:, :1].long(), 1)

        runner.model.forward = forward
        runner.model.compute_logits = compute_logits


def _follow(runner: Any) -> list[tuple[tuple[int, ...], slice]]:
    """Returns a list that always holds the prompt and the rows of each request in the runner's current step."""
    spans: list[tuple[tuple[int, ...], slice]] = []
    prepare_inputs, requests = runner.prepare_inputs, runner.req_states

    def following(*args: Any, **kwargs: Any) -> Any:
        batch = prepare_inputs(*args, **kwargs)
        starts = batch.query_start_loc.tolist()
        spans.clear()
        for row, slot in enumerate(batch.idx_mapping_np[: batch.num_reqs]):
            prompt = requests.all_token_ids.gpu[slot, : requests.prompt_len.np[slot]]
            spans.append((tuple(prompt.tolist()), slice(starts[row], starts[row + 1])))
        return batch

    runner.prepare_inputs = following
    return spans
