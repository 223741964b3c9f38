"""How near a draft comes to failing the self-check, as its largest error over that error's tolerance."""

from contextlib import contextmanager

import pytest
import torch

from graph_proposer.selfcheck import judge, reference, rounding
from graph_proposer.selfcheck.probe import Probes
from tests.engine import families, models, subtle
from tests.engine.live import live
from tests.support.blocks import random_block
from tests.support.heads import random_head

LONG = 4096
NO_GRAPHS = {"enforce_eager": True, "compilation_config": None}
INT8 = NO_GRAPHS | {"options": {"backend": "inductor", "quantization": "int8"}}


def with_config(pair, **more):
    """Returns the pair with these keys added to the configs of both the target and the draft."""
    target, draft = (each and each._replace(config=each.config | more) for each in (pair.target, pair.draft))
    return pair._replace(target=target, draft=draft)


def dense_head():
    return families.Pair("eagle3", models.target(), random_head(attention_bias=True))


def head_with_experts():
    return with_config(families.glm4_moe(), routed_scaling_factor=2.5)


def block_draft(method):
    return families.Pair(method, models.target(), random_block(method, attention_bias=True))


def faults_for(create, outliers):
    """Returns the names of the faults that must be caught in the draft that `create` makes.

    Outliers make the dense head attend to one key, and it goes on doing so under another scale.
    """
    faults = {name for name in subtle.FAULTS if "expert" not in name or create is head_with_experts}
    return sorted(faults - {"an attention scale off by 10%"} if outliers and create is dense_head else faults)


@contextmanager
def serving(pair, folder, **settings):
    paths = with_config(pair, max_position_embeddings=LONG).save(folder)
    defaults = {"dtype": "bfloat16", "max_model_len": LONG, "kv_cache_memory_bytes": 64 << 20}
    with live(*paths, f"graph_{pair.method}", **defaults | {"options": {"buckets": [2]}} | settings) as server:
        yield server


def nearness(server, seed=0):
    """Sets the draft up again on other probes. Returns the worst error and its name; above 1, something steps down."""
    worst = [(0.0, "")]
    create = Probes.__init__

    def seeded(self, *args):
        create(self, *args)
        self._generator.manual_seed(seed)

    def first_fault(errors):
        errors = list(errors)
        if errors[0].name != "states after the experts":  # inconclusive errors count only when they persist
            worst.extend((size / limit, name) for name, size, limit in errors if limit)
        return rounding.first_fault(errors)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Probes, "__init__", seeded)
        for module in (judge, reference):
            monkeypatch.setattr(module, "first_fault", first_fault)
            # Sooner than in service, where an error that passes as it is would seem nearer to failing than it is.
            monkeypatch.setattr(module, "needs_measuring", lambda errors: any(5 * x.size > x.tolerance for x in errors))
        server.set_up_again()
    return max(worst)


@contextmanager
def redrawn(server, seed, outliers=False):
    """Gives the draft other weights of the same spread.

    With outliers, as in a large model, two channels of the residual are 100 times the rest, a norm's largest weights
    are 20 times the rest, and a few biases of queries and keys are 50 times the rest.
    """
    model = server.speculator.model
    generator = torch.Generator().manual_seed(seed)
    weights = dict(model.named_parameters())
    own = (name for name in weights if not name.endswith(("head.weight", "embed_tokens.weight")))  # not the target's
    saved = {name: weights[name].data.clone() for name in own if weights[name].is_floating_point()}
    with torch.inference_mode():
        for name, original in saved.items():
            weight = weights[name].data
            weight.copy_(original.flatten()[torch.randperm(weight.numel(), generator=generator)].view_as(weight))
            if outliers and name.endswith(("o_proj.weight", "down_proj.weight")):
                weight[[3, 40]] *= 100
            elif outliers and "norm" in name:
                weight[[5, -2]] *= 20 if len(weight) >= models.HIDDEN else 4
            elif outliers and name.endswith("qkv_proj.bias"):
                weight[15 : len(weight) * 3 // 4 : 32] *= 50
            elif outliers and name.endswith("fc.weight") and server.speculator.method == "eagle":
                # EAGLE feeds its state back with no norm. Undamped, the outliers grow each step and overflow float16.
                weight[:, [models.HIDDEN + 3, models.HIDDEN + 40]] /= 200
        model.process_weights_after_loading()  # a block draft's module has copies
    try:
        yield
    finally:
        with torch.inference_mode():
            for name, original in saved.items():
                weights[name].data.copy_(original)
            model.process_weights_after_loading()


def honest(server, seed, outliers=False):
    """Returns the nearness of a sound draft that rounds differently from vLLM, and in its graphs than in eager."""
    with pytest.MonkeyPatch.context() as monkeypatch, redrawn(server, seed, outliers):
        subtle.split_sums(monkeypatch)
        if seed % 2:
            subtle.fused_rounding(monkeypatch)
        else:
            subtle.in_graphs(subtle.fused_rounding, monkeypatch)
        return nearness(server, seed)
