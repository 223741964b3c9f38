"""A worker extension for an engine whose drafts are stock's."""

import pickle
from dataclasses import replace
from functools import partial

from tests.ascend.support import latent_kernels, stand_in
from tests.ascend.support.no_device import HAS_NPU

if not HAS_NPU:
    latent_kernels.register()
    # Stock reads host tensors while it captures, and here those look like the device's.
    type(stand_in.state).refuses_host_reads = property(lambda _: False, lambda *_: None)

ROUNDS = 10


def _with_frozen_lengths(resolve_tasks, source):
    def frozen(name, value):
        return [min(length, 1) for length in value] if name in ("actual_seq_lengths_kv", "actual_seq_kvlen") else value

    tasks = resolve_tasks(source)
    return tuple(replace(task, kwargs={name: frozen(name, x) for name, x in task.kwargs.items()}) for task in tasks)


class Watched:
    def start_recording(self):
        speculator, self.report = self.model_runner.speculator, {"drafts": []}
        propose, is_ours = speculator.propose, hasattr(speculator, "proposer")
        layers = self.vllm_config.compilation_config.static_forward_context
        # Each request has one block. Past its length lie rejected rows, which follow the padding and are never read.
        lengths = {}

        def recording(*args, **kwargs):
            drafts = propose(*args, **kwargs)
            self.report["drafts"].append(drafts.tolist())
            if len(self.report["drafts"]) <= ROUNDS:
                batch, num_rejected = args[0], args[6]
                blocks = speculator.block_tables.input_block_tables[0][: batch.num_reqs, 0].tolist()
                lengths.update(zip(blocks, (batch.seq_lens[: batch.num_reqs] - num_rejected).tolist(), strict=True))
            if len(self.report["drafts"]) == ROUNDS:
                caches = [part for name in sorted(speculator.draft_attn_layer_names) for part in layers[name].kv_cache]
                self.report["cache"] = [
                    part[block, :end].cpu().clone() for part in caches for block, end in lengths.items()
                ]
                if is_ours:
                    self.report["counts so far"] = dict(speculator.proposer.counts.values)
            return drafts

        speculator.propose = recording

    def recording(self):
        return pickle.dumps(self.report)

    def freeze_lengths(self):
        """As if the update of each graph's attention tasks had been lost."""
        speculator = self.model_runner.speculator
        for manager in (speculator.prefill_cudagraph_manager, speculator.decode_cudagraph_manager):
            for graph in manager.graphs.values():
                graph.resolve_tasks = partial(_with_frozen_lengths, graph.resolve_tasks)
