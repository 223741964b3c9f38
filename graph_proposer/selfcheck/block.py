"""The stages of a block draft's round, and what the reference makes of each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_proposer.round.observer import Stage
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.reference import Comparison, Reference, Run, Stages


class BlockComparison(Comparison):
    written = ("the fresh keys", "the fresh values")
    picked_from = "what the drafts are picked from"

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def stages(self, run: Run, seen: dict[Stage, list[Tensor]]) -> Stages:
        stages = {stage: once[0] for stage, (once,) in seen.items()}
        for name, rows in zip(self.written, (run.outputs.keys, run.outputs.values), strict=True):
            stages |= {(name, layer): each[: run.survivors] for layer, each in enumerate(rows)}
        return stages | {(self.picked_from, len(run.head.layers) - 1): run.outputs.states[0]}

    def expect(self, runs: Sequence[Run], ours: Stages, perturb: Layer) -> Stages:
        """Runs the reference once for all runs. The reference lays out the block too, so our layout is checked."""
        reference = self._reference
        num_layers = len(runs[0].head.layers)
        k = runs[0].outputs.drafts.shape[1]
        anchors = torch.stack([run.batch.next_tokens for run in runs])  # [runs, 1]
        tokens = reference.block_tokens(anchors)  # [runs, block_length]
        starts = torch.stack([run.batch.positions[:1] + run.survivors for run in runs])
        positions = starts + torch.arange(tokens.shape[1], device=tokens.device)
        expected = self._fresh(runs, perturb)
        expected |= reference.stages(tokens.flatten(), positions.flatten(), hidden=None, ours=ours, perturb=perturb)

        states = expected.pop(("states", num_layers - 1)).view(*tokens.shape, -1)[:, -k:].flatten(0, 1)
        previous = torch.cat([anchors, torch.cat([run.outputs.drafts[:, :-1] for run in runs])], 1).flatten()
        expected[self.picked_from, num_layers - 1] = reference.with_previous_tokens(states, previous)

        for layer in range(num_layers):
            # Our values are seen before they are scaled.
            expected["values", layer] = expected["values", layer] / reference.value_scale
            expected["attention", layer] = torch.cat([self._attend(layer, run, perturb) for run in runs])
        return expected

    def _fresh(self, runs: Sequence[Run], perturb: Layer) -> Stages:
        """Returns what the reference would write to the cache for the fresh positions."""
        states = torch.cat([run.batch.states[0][: run.survivors] for run in runs])
        positions = torch.cat([run.batch.positions[: run.survivors] for run in runs])
        hidden = perturb(self._reference.combine(perturb(states)))
        return {
            (name, layer): perturb(rows)
            for layer, keys_and_values in enumerate(self._reference.context_keys_values(hidden, positions))
            for name, rows in zip(self.written, keys_and_values, strict=True)
        }

    def _attend(self, layer: int, run: Run, perturb: Layer) -> Tensor:
        ours = {name: rows.cpu() for (name, depth), rows in run.stages.items() if depth == layer}
        of_the_block = ours["keys"], ours["values"] * self._reference.value_scale
        keys, values = (
            torch.cat([run.cached[name, layer], ours[name], own])
            for name, own in zip(self.written, of_the_block, strict=True)
        )
        return perturb(self._reference.attend(layer, perturb(ours["queries"]), keys, values))
