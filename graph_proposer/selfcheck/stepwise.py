"""The stages of a round that takes one step a token.

A row is a position: a request's fresh ones that survived, then its drafted ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.hooks import Stage
from graph_proposer.selfcheck.reference import Comparison, Reference, Run, Stages


class StepwiseComparison(Comparison):
    written, picked_from = ("keys", "values"), "states"

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def stages(self, run: Run, seen: dict[Stage, list[Tensor]]) -> Stages:
        """With zeros where the round skips a row."""
        outputs, fresh, last = run.outputs, _num_fresh(run), len(run.head.layers) - 1

        def rows(steps: Sequence[Tensor]) -> Tensor:
            start = steps[0][0, :fresh]
            return torch.cat([start.new_zeros(fresh - len(start), *start.shape[1:]), start, *(x[0] for x in steps[1:])])

        stages = {stage: rows(steps) for stage, steps in seen.items()}
        stages["states", last] = rows(outputs.states.split(1, 1))
        for layer in range(last + 1):  # as they would be written
            stages["keys", layer][: run.survivors] = outputs.keys[layer, : run.survivors]
            stages["values", layer][: run.survivors] = outputs.values[layer, : run.survivors]
        return stages

    def expect(self, runs: Sequence[Run], ours: Stages, perturb: Layer) -> Stages:
        """All runs in one pass. Given our attention, no row depends on another."""
        layers, tokens, positions, hidden = range(len(runs[0].head.layers)), [], [], []
        for run in runs:
            batch, drafts = run.batch, run.outputs.drafts[0, :-1].clamp(0, run.head.weights.vocab_size - 1)
            tokens += [torch.cat([batch.token_ids[run.head.shift : run.survivors].long(), batch.next_tokens, drafts])]
            positions += [batch.positions[0] + torch.arange(len(tokens[-1]), device=drafts.device)]
            if batch.states:
                fed_back = run.stages["the next step's input", layers[-1]][run.survivors - 1 : -1]
                combined = self._reference.combine(perturb(batch.states[0][: run.survivors]))
                hidden += [perturb(combined), perturb(fed_back)]  # a layer that quantizes its input rounds both
        inputs = torch.cat(tokens), torch.cat(positions), torch.cat(hidden) if hidden else None
        expected = self._reference.stages(*inputs, ours, perturb)

        def attend(run: Run, layer: int) -> Tensor:
            read = [torch.cat([run.cached[name, layer], run.stages[name, layer].cpu()]) for name in self.written]
            return perturb(self._reference.attend(layer, perturb(run.stages["queries", layer].cpu()), *read))

        return expected | {("attention", i): torch.cat([attend(run, i) for run in runs]) for i in layers}

    def computed(self, runs: Sequence[Run], stages: Stages) -> Stages:
        """In the last layer, a row that leads to no draft gives only its keys and values."""
        last = len(runs[0].head.layers) - 1
        drafting = torch.cat([torch.arange(len(run.stages["states", last])) >= _num_fresh(run) - 1 for run in runs])
        return {
            (name, layer): rows.cpu()[drafting] if layer == last and name not in self.written else rows
            for (name, layer), rows in stages.items()
        }


def _num_fresh(run: Run) -> int:
    """A stand-alone draft also takes the token just sampled."""
    return run.survivors + 1 - run.head.shift
