"""A worker extension for an engine whose drafts are stock's."""

import pickle

from tests.ascend.support import latent_kernels, stand_in
from tests.ascend.support.no_device import HAS_NPU

if not HAS_NPU:
    latent_kernels.register()
    # Stock reads host tensors while it captures, and here those look like the device's.
    type(stand_in.state).refuses_host_reads = property(lambda _: False, lambda *_: None)

ROUNDS = 10


class Watched:
    def start_recording(self):
        speculator, self.report = self.model_runner.speculator, {"drafts": []}
        propose, is_ours = speculator.propose, hasattr(speculator, "counts")
        layers = self.vllm_config.compilation_config.static_forward_context

        def recording(*args, **kwargs):
            drafts = propose(*args, **kwargs)
            self.report["drafts"].append(drafts.tolist())
            if len(self.report["drafts"]) == ROUNDS:
                caches = [part for name in sorted(speculator.draft_attn_layer_names) for part in layers[name].kv_cache]
                self.report["cache"] = [part[1:].cpu().clone() for part in caches]
                if is_ours:
                    self.report["counts so far"] = dict(speculator.proposer.counts.values)
            return drafts

        speculator.propose = recording

    def recording(self):
        counts = getattr(self.model_runner.speculator, "counts", None)
        return pickle.dumps(self.report | {"counts": counts and counts.values})
