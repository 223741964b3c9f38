"""The stages of a stepwise round, and what the reference makes of each.

A stage has a row for each position of a request: first the fresh positions that survived, and then the drafted ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_proposer.round.observer import Stage
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.reference import Comparison, Reference, Run, Stages


class StepwiseComparison(Comparison):
    written = ("keys", "values")
    picked_from = "states"

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def stages(self, run: Run, seen: dict[Stage, list[Tensor]]) -> Stages:
        """Returns our stages, with zeros in the rows that the round skips."""
        outputs = run.outputs
        num_fresh = _num_fresh(run)
        last = len(run.head.layers) - 1

        def rows(steps: Sequence[Tensor]) -> Tensor:
            first_step, *later_steps = (x[0] for x in steps)
            computed = first_step[:num_fresh]
            skipped = computed.new_zeros(num_fresh - len(computed), *computed.shape[1:])
            return torch.cat([skipped, computed, *later_steps])

        stages = {stage: rows(steps) for stage, steps in seen.items()}
        stages["states", last] = rows(outputs.states.split(1, 1))
        for layer in range(last + 1):  # the fresh rows are compared as they would be written to the cache
            stages["keys", layer][: run.survivors] = outputs.keys[layer, : run.survivors]
            stages["values", layer][: run.survivors] = outputs.values[layer, : run.survivors]
        return stages

    def expect(self, runs: Sequence[Run], ours: Stages, perturb: Layer) -> Stages:
        """Runs the reference once for all runs. It is given our attention, so no row depends on another."""
        layers = range(len(runs[0].head.layers))
        tokens, positions, hidden = [], [], []
        for run in runs:
            batch = run.batch
            fresh = batch.token_ids[run.head.shift : run.survivors].long()
            drafts = run.outputs.drafts[0, :-1].clamp(0, run.head.weights.vocab_size - 1)
            tokens.append(torch.cat([fresh, batch.next_tokens, drafts]))
            positions.append(batch.positions[0] + torch.arange(len(tokens[-1]), device=drafts.device))
            if batch.states:
                fed_back = run.stages["the next step's input", layers[-1]][run.survivors - 1 : -1]
                combined = self._reference.combine(perturb(batch.states[0][: run.survivors]))
                hidden += [perturb(combined), perturb(fed_back)]  # a layer that quantizes its input rounds both
        all_hidden = torch.cat(hidden) if hidden else None
        expected = self._reference.stages(torch.cat(tokens), torch.cat(positions), all_hidden, ours, perturb)

        def attend(run: Run, layer: int) -> Tensor:
            keys, values = (torch.cat([run.cached[x, layer], run.stages[x, layer].cpu()]) for x in self.written)
            return perturb(self._reference.attend(layer, perturb(run.stages["queries", layer].cpu()), keys, values))

        return expected | {("attention", layer): torch.cat([attend(run, layer) for run in runs]) for layer in layers}

    def computed(self, runs: Sequence[Run], stages: Stages) -> Stages:
        """In the last layer, a row that leads to no draft gives only its keys and values."""
        last = len(runs[0].head.layers) - 1
        drafting = torch.cat([torch.arange(len(run.stages["states", last])) >= _num_fresh(run) - 1 for run in runs])
        return {
            (name, layer): rows.cpu()[drafting] if layer == last and name not in self.written else rows
            for (name, layer), rows in stages.items()
        }


def _num_fresh(run: Run) -> int:
    """Returns how many fresh rows count. A stand-alone draft has one more, for the token just sampled."""
    return run.survivors + 1 - run.head.shift
