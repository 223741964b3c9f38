"""An engine that stays up while tests plant faults in it, set its draft up again and serve from it."""

import random
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from prometheus_client import REGISTRY

from tests.engine.harness import Run, engine
from tests.engine.models import VOCAB
from tests.support.inside import set_up_again, settings_with


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def greedy(max_tokens, **settings):
    from vllm import SamplingParams

    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | settings)


def metric(name):
    """Label values -> value, summed over models and engines, from the default registry. Zeros are left out."""
    values = Counter()
    for sample in (sample for family in REGISTRY.collect() for sample in family.samples):
        if sample.name == f"graph_proposer_{name}":
            labels = sorted(sample.labels.items())
            values[tuple(value for label, value in labels if label not in ("model_name", "engine"))] += sample.value
    return +values


class Live:
    def __init__(self, llm, gauges_before):
        self.llm, self._gauges_before = llm, gauges_before

    def state(self):
        """What the gauges say of this engine: backend, reason, self-check and buckets."""
        backends, results, graphs = (metric(name) - before for name, before in self._gauges_before.items())
        assert backends.total() == results.total() == 1, (backends, results)
        return *next(iter(backends)), *next(iter(results)), sorted(int(bucket) for (bucket,) in graphs)

    @property
    def speculator(self):
        """Of an engine in this process."""
        return self.llm.collective_rpc(lambda worker: worker.model_runner.speculator)[0]

    def set_up_again(self):
        self.llm.collective_rpc(set_up_again)

    def record(self):
        assert self.llm.reset_prefix_cache()
        self.llm.collective_rpc("start_recording")

    def run_of(self, texts, cached_tokens=0):
        return Run(texts, self.llm.collective_rpc("recording"), cached_tokens)

    def generate(self, requests):
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        return self.llm.generate(prompts, [settings for _, settings in requests], use_tqdm=False)

    def serve(self, *waves):
        """Each wave is a list of (prompt, settings). By default, one that needs buckets 1 and 4 and pads."""
        self.record()
        waves = waves or [[(text(length, length), greedy(count)) for length, count in ((3, 7), (14, 8), (30, 13))]]
        outputs = [output for wave in waves for output in self.generate(wave)]
        texts = {output.request_id: [*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs}
        return self.run_of(texts, sum(output.num_cached_tokens for output in outputs))


@contextmanager
def live(*args, **kwargs):
    """The recorder's ban on host syncs is lifted, since an audit and a new set-up need them."""
    gauges = {name: metric(name) for name in ("backend", "self_check", "graphs")}
    with patch("tests.engine.recorder.forbid_host_sync", nullcontext), engine(*args, **kwargs) as llm:
        yield Live(llm, gauges)


def with_options(server, monkeypatch, **options):
    settings = settings_with(server.speculator, **{"backend": "replay"} | options)
    monkeypatch.setattr(server.speculator.proposer.setup, "settings", settings)
