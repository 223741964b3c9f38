"""What a job may go on to do with its engine, named by its setting "then". Each returns what the test looks at."""

import math
import pickle
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from graph_proposer.round.attention import fused_tail
from graph_proposer.serving.live_check import MAX_DOUBTS
from graph_proposer.serving.options import Options
from tests.ascend.support import launches, models
from tests.ascend.support.engine import serve, workload
from tests.engine import faults, training
from tests.engine.models import without_shared
from tests.support.heads import random_head
from tests.support.inside import dispatcher_of, head_of, set_up_again, settings_with, state_of
from tests.support.patches import OF_ASCEND, has

ROLLOUTS = [(prompt[:20], 5) for prompt, _ in workload()[:2]]
SHORT = [([1, 2, 3], 6), ([4, 5, 6], 6)]


class Trainer(training.Trainer):
    @staticmethod
    def untrained():
        head = random_head(**models.SHAPE, draft_vocab_size=256, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
        target = models.target()
        target.tensors["lm_head.weight"] = head.tensors["lm_head.weight"]  # among four tokens a stale copy may not show
        return {"target": target, "draft": without_shared(head)}


def _state(llm):
    return llm.collective_rpc("graph_proposer_metrics")[0]


def _rollouts(llm, trainer, requests=ROLLOUTS):
    llm.collective_rpc("start_recording", kwargs={"with_costs": False})
    texts = serve(llm, requests)
    ranks = [pickle.loads(report) for report in llm.collective_rpc("recording")]
    return {"texts": texts, "ranks": ranks, "head": trainer.head, "metrics": _state(llm)}


def _spoil_a_graph(worker, bucket):
    graphs = dispatcher_of(worker.model_runner.speculator)._graphs
    replay = graphs[bucket]
    graphs[bucket] = lambda lengths: tuple(-x if x.is_floating_point() else x for x in replay(lengths))


def _let_stock_capture(worker):
    from tests.ascend.support import stand_in

    stand_in.state.refuses_host_reads = False  # it reads host tensors, which here look like the device's


def _release_graphs_in_sleep(worker):
    from vllm_ascend.ascend_config import get_ascend_config

    get_ascend_config().rl_config.sleep_mode_extra_cleanup = True
    worker.model_runner.use_aclgraph = True  # it says so only of a compiled target, which needs CANN


def reinforcement_learning(llm):
    """Three steps of training. Then both graphs go wrong, one after the other, and the audit of an update finds it."""
    trainer, runs = Trainer(Path("trained")), {"start": {"metrics": _state(llm)}}
    sleep, runs["released"] = llm.sleep, []

    def noting_what_is_left(level):
        sleep(level)
        runs["released"] += llm.collective_rpc(lambda worker: dispatcher_of(worker.model_runner.speculator).buckets)

    llm.sleep = noting_what_is_left
    for trained in ("draft", "target", "both"):
        if trained == "both":
            llm.collective_rpc(_release_graphs_in_sleep)
        trainer.step(llm)
        runs[trained] = _rollouts(llm, trainer)

    llm.collective_rpc(_let_stock_capture)
    for bucket in (1, 4):
        llm.collective_rpc(_spoil_a_graph, args=(bucket,))
        trainer.send(llm, "draft")
        runs[f"bucket {bucket} spoilt"] = _rollouts(llm, trainer, ROLLOUTS[1:])
        sleep(level=1)
        llm.wake_up()
        runs[f"woken without {bucket}"] = _rollouts(llm, trainer, ROLLOUTS[1:])
    return runs


def _load_without(worker):
    """What comes of a load in which torchair is out of order, and of a strict one with no Triton."""
    from graph_proposer.engine.platforms import ascend

    speculator, found = worker.model_runner.speculator, {}
    platform, setup = speculator.platform, speculator.proposer.setup
    platform._backends = ["torchair", "acl"]
    with mock.patch.object(ascend, "TorchairBackend", side_effect=RuntimeError("planted")):
        set_up_again(worker)
    found["torchair"] = worker.graph_proposer_metrics(), type(head_of(speculator).operators).__name__
    setup.settings = settings_with(speculator, strict=True)
    with mock.patch.object(ascend, "HAS_TRITON", False), pytest.raises(ValueError) as refusal:
        set_up_again(worker)
    return found | {"Triton": str(refusal.value)}


def without_torchair_or_triton(llm):
    return llm.collective_rpc(_load_without)[0]


def _set_up_on_auto(worker):
    speculator = worker.model_runner.speculator
    speculator.proposer.setup.settings = settings_with(speculator)
    _let_stock_capture(worker)
    set_up_again(worker)
    return len(worker.model_runner.speculator.decode_cudagraph_manager.graphs)


def with_no_backend_named(llm):
    return {"stock_graphs": llm.collective_rpc(_set_up_on_auto)[0], "metrics": _state(llm)}


def patches_that_hold(llm):
    """It needs no engine, but with no NPU only an engine's process can import vllm-ascend."""
    return [patch.name for patch in OF_ASCEND if has(patch.resolve_owner(), patch.attribute)]


def _audit_every_step(worker):
    speculator = worker.model_runner.speculator
    del speculator.propose  # the recorder's, which forbids a wait for the device
    speculator.platform.settings = replace(speculator.platform.settings, options=Options.parse({"audit": 1}))


def held_to_stock(llm):
    """Returns the metrics once every step of some more requests has been checked against stock."""
    llm.collective_rpc(_audit_every_step)
    serve(llm, [(prompt[:40], 8) for prompt, _ in workload()])
    return _state(llm)


def misread(llm):
    llm.collective_rpc(_audit_every_step)
    with pytest.MonkeyPatch.context() as monkeypatch:
        faults.misreading(next_tokens=lambda tokens: tokens ^ 1)(monkeypatch)
        serve(llm, [([1, 2, 3], 4 * MAX_DOUBTS + 8)])
    return _state(llm)


def freeze_stocks_lengths(llm):
    """Serves the same requests with sound graphs, with faulty ones until there is a verdict, and once more."""
    requests = [(workload()[2][0][start : start + 45], 32) for start in (0, 30, 60, 90)]

    def wave():
        before = sum(_state(llm)["graph_proposer_stock_rounds_total"].values())
        texts, metrics = list(serve(llm, requests).values()), _state(llm)
        rounds = sum(metrics["graph_proposer_stock_rounds_total"].values()) - before
        return {"texts": texts, "rounds": rounds, "metrics": metrics}

    waves = [wave()]
    llm.collective_rpc("freeze_lengths")
    while len(waves) < 12 and not any(waves[-1]["metrics"]["graph_proposer_audits_total"].values()):
        waves.append(wave())
    return [*waves, wave()]


def graph_rules(llm):
    """Returns which rules hold as the engine is, and with each of vllm-ascend's settings that should add one."""
    from vllm_ascend.ascend_config import get_ascend_config

    from graph_proposer.engine.platforms.ascend import AscendPlatform

    def rules_with(owner=None, name=None, value=None):
        with mock.patch.dict(vars(owner), {name: value}) if owner else nullcontext():  # some are frozen
            rules = AscendPlatform.graph_rules(llm.llm_engine.vllm_config)
        return {rule for rule, holds in rules._asdict().items() if holds}

    ascend = get_ascend_config()
    return {
        "as it is": rules_with(),
        "expert offload": rules_with(ascend.expert_offload_config, "enabled", True),
        "split o_proj": rules_with(ascend.finegrained_tp_config, "oproj_tensor_parallel_size", 2),
        "split lm_head": rules_with(ascend.finegrained_tp_config, "lmhead_tensor_parallel_size", 2),
    }


def _let_stock_draft(worker):
    from tests.ascend.support.recorder import _counting

    speculator, worker.stock_launches = worker.model_runner.speculator, []

    def counted(*args, **kwargs):
        if kwargs.get("dummy_run"):
            return speculator.stock.own_propose(*args, **kwargs)
        costs = Counter()
        launches.put_on_device(args[2:])
        with _counting(costs, has_host_tensors=True):
            drafts = speculator.stock.own_propose(*args, **kwargs)
        if kwargs["num_speculative_tokens"] and not args[0].has_prefill:
            worker.stock_launches.append(costs["launches"])
        return drafts

    speculator.propose = counted


def _stock_launches(worker):
    return worker.stock_launches


def stocks_launches(llm):
    """Counts what stock launches in a few decode steps of the same engine. With `audit` it has its graphs."""
    llm.collective_rpc(_let_stock_draft)
    serve(llm, SHORT)
    return {"launches": llm.collective_rpc(_stock_launches)[0]}


def beside_stock(llm):
    """Holds a few steps to stock first."""
    llm.collective_rpc(_audit_every_step)
    serve(llm, SHORT)
    return {"metrics": _state(llm)} | stocks_launches(llm)


@torch.inference_mode()
def _check_spoilt_mxfp8(worker):
    from vllm_ascend.attention import attention_c8_mxfp

    from graph_proposer.round.attention import mxfp8

    speculator, attend = worker.model_runner.speculator, mxfp8.quant_flash_attn
    self_check = state_of(speculator).bound.self_check
    (reader,) = dispatcher_of(speculator).round.readers

    def with_lse(change):
        def spoilt(*args, **kwargs):
            out, lse = attend(*args, **kwargs)
            return out, change(lse)

        return mxfp8, "quant_flash_attn", spoilt

    def fault_with(*patch):
        with mock.patch.object(*patch) if patch else nullcontext(), worker.model_runner.draft_context():
            return next((step.because for step in self_check.check_round()[1]), None)

    for part in reader._cache:  # as a linear layer's state leaves them
        part.view(torch.uint8)[:4] = 255
    return {
        "sound": fault_with(),
        "is restored": all(bool((part.view(torch.uint8)[:4] == 255).all()) for part in reader._cache),
        "lse in base 2": fault_with(*with_lse(lambda lse: lse / math.log(2))),
        "twice the weight": fault_with(*with_lse(lambda lse: lse + math.log(2))),
        "no scales of keys": fault_with(attention_c8_mxfp, "scatter_mxfp_k_scale_cache", lambda *_: None),
        "a tail scaled by 1.1": fault_with(fused_tail, "softmax_scale", lambda dim: 1.1 * dim**-0.5),
    }


def beside_stock_and_spoilt(llm):
    """Also returns what the self-check says of an MXFP8 cache with each of several faults."""
    return beside_stock(llm) | {"faults": llm.collective_rpc(_check_spoilt_mxfp8)[0]}
