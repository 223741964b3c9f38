"""Plays an RL framework: each step changes the target, the draft or both, and sends them through vLLM's own API."""

from itertools import cycle

import torch

from tests.engine import models
from tests.engine.live import live, text
from tests.support.heads import random_head

SHARED = {"embed_tokens.weight": "model.embed_tokens.weight", "lm_head.weight": "lm_head.weight"}
SETTINGS = {"enable_sleep_mode": True, "weight_transfer_config": {"backend": "files"}}


def nudged(checkpoint, seed):
    generator = torch.Generator().manual_seed(seed)
    noisy = {name: x * (1 + torch.randn(x.shape, generator=generator) / 3) for name, x in checkpoint.tensors.items()}
    return checkpoint._replace(tensors=noisy)


def serving(folder, method="graph_eagle3", options=None, speculative=None, draft=None, **settings):
    import tests.engine.transfer  # noqa: F401  # a forked worker inherits the registration

    trainer = Trainer(folder, draft)
    return live(trainer.saved("target"), trainer.saved("draft"), method, options, speculative, **SETTINGS | settings)


class Trainer:
    """By default its head is EAGLE-3's, and borrows the target's embedding and output layer."""

    def __init__(self, folder, draft=None):
        self.folder, self._plan, self._seed = folder, cycle([["draft"], ["target"], ["target", "draft"]]), 0
        self._first = self.untrained() | ({"draft": draft} if draft else {})
        self.now = dict(self._first)

    @staticmethod
    def untrained():
        return {"target": models.target(), "draft": models.without_shared(random_head(draft_vocab_size=256))}

    @property
    def head(self):
        """With the layers that it borrows, for the reference."""
        borrowed = {ours: self.now["target"].tensors[its] for ours, its in SHARED.items()}
        return self.now["draft"]._replace(tensors=self.now["draft"].tensors | borrowed)

    def saved(self, name):
        return models.save(self.now[name], self.folder / name)

    def train(self, *names):
        self._seed += 1
        self.now |= {name: nudged(self._first[name], self._seed) for name in names}

    def begin(self, llm, name):
        """Returns the update's chunks."""
        path, names = f"{self.saved(name)}/model.safetensors", list(self.now[name].tensors)
        (llm.start_draft_weight_update if name == "draft" else llm.start_weight_update)()
        chunks = 1 + self._seed % 3
        return [{"update_info": {"path": path, "names": names[first::chunks]}} for first in range(chunks)]

    def send(self, llm, name):
        for chunk in self.begin(llm, name):
            llm.update_weights(chunk)
        llm.finish_weight_update()

    def step(self, llm):
        """Level-2 sleep discards the target, so a step sleeps only if it sends one. Else the target's update would
        refresh the draft's copies, and hide a draft's update that went unnoticed."""
        trained = next(self._plan)
        self.train(*trained)
        if "target" in trained:
            llm.sleep(level=2)
            llm.wake_up(tags=["weights"])
        for name in trained:
            self.send(llm, name)
        if "target" in trained:
            llm.wake_up(tags=["kv_cache"])
        assert llm.reset_prefix_cache()


def rollouts(server, seed):
    """The tokens and log probabilities of four samples."""
    from vllm import SamplingParams

    settings = SamplingParams(n=4, temperature=1, seed=seed, max_tokens=7, logprobs=0, ignore_eos=True)
    (output,) = server.generate([(text(19, seed), settings)])
    tokens = [list(sample.token_ids) for sample in output.outputs]
    return tokens, [next(iter(each.values())).logprob for sample in output.outputs for each in sample.logprobs]
