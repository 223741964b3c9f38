"""The self-check in 16 and 8 bits: small faults are caught, and rounding is not. `make soak` runs many more seeds."""

from contextlib import nullcontext
from functools import partial

import pytest

from graph_proposer.round.operators.cpu import CpuOperators
from tests.engine import margins, subtle
from tests.engine.live import greedy, metric, text, with_options

pytestmark = pytest.mark.slow

SET_UPS = {
    "bfloat16": (margins.dense_head, {}),
    "int8": (margins.dense_head, margins.INT8),
    "experts": (margins.head_with_experts, {}),
    "experts with int8": (margins.head_with_experts, margins.INT8),
    "DSpark": (partial(margins.block_draft, "dspark"), {}),
    "DFlash with int8": (partial(margins.block_draft, "dflash"), margins.INT8),
}


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    create, settings = SET_UPS[request.param]
    with margins.serving(create(), tmp_path_factory.mktemp("subtle"), **settings) as server:
        server.name = request.param
        yield server


def on(*names):
    return pytest.mark.parametrize("server", names or SET_UPS, indirect=True)


@on()
@pytest.mark.parametrize("outliers", [False, True])
def test_each_fault_sends_the_draft_to_stock(server, log, outliers):
    with margins.redrawn(server, 0, outliers=True) if outliers else nullcontext():
        for name in margins.faults_for(SET_UPS[server.name][0], outliers):
            with pytest.MonkeyPatch.context() as monkeypatch:
                subtle.FAULTS[name](monkeypatch)
                server.set_up_again()
            assert server.state() == ("stock", "self_check", "failed", []), name
    assert log.text.count("steps down to stock") == log.text.count(" off by "), "an exception is no catch"


@on()
@pytest.mark.parametrize("outliers", [False, True])
def test_other_rounding_passes(server, outliers):
    for seed in range(2):
        worst = margins.honest(server, seed, outliers)
        assert server.state()[2] == "passed", worst


@pytest.mark.soak
@on("bfloat16")
def test_a_scale_that_outliers_hide_changes_fewer_drafts_than_rounding_does(server):
    def drafts(*plants):
        with pytest.MonkeyPatch.context() as monkeypatch:
            for plant in plants:
                plant(monkeypatch)
            server.set_up_again()
            return server.serve([(text(length, length), greedy(30)) for length in (3, 14, 30, 60, 200)]).drafts()

    def changed(*plants):
        return sum(sound.get(so_far, tokens) != tokens for so_far, tokens in drafts(*plants).items())

    with margins.redrawn(server, 0, outliers=True):
        sound = drafts()
        assert changed(subtle.attention_scale) < changed(subtle.split_sums, subtle.fused_rounding)


IN_A_BLOCK = {
    "the fresh keys": lambda weights, _: {"hidden_norm": weights.norm},
    "attention": lambda weights, _: {"causal": [False, True]},
    "queries": lambda weights, _: {"mask_token_id": 7},
    "the fresh values": lambda weights, _: {"attention_value_scale": 0.9},
    "drafts": lambda weights, _: {"markov_w2": weights.markov_w2._replace(weight=weights.markov_w2.weight.flip(0))},
    "what the drafts are picked from": lambda weights, _: {"markov_w1": weights.markov_w1.flip(0)},
}


@on("DSpark")
@pytest.mark.parametrize("stage", IN_A_BLOCK)
def test_a_fault_in_a_block_is_named_by_its_stage(server, log, monkeypatch, stage):
    subtle.in_weights(IN_A_BLOCK[stage], monkeypatch)
    server.set_up_again()
    assert server.state()[:3] == ("stock", "self_check", "failed") and stage in log.text


@on("int8")
@pytest.mark.parametrize(
    "change",
    [lambda dense: dense._replace(bias=None), lambda dense: dense._replace(weight=dense.weight * 1.04)],
    ids=["no bias", "scales off by 4%"],
)
def test_faulty_int8_kernels_give_way_to_plain_torch(server, log, monkeypatch, change):
    linear = CpuOperators.linear
    monkeypatch.setattr(CpuOperators, "linear", lambda self, dense: linear(self, change(dense)))
    server.set_up_again()
    assert server.state()[1:3] == ("kernels", "stepped_down") and "an int8 product" in log.text


@on("bfloat16", "experts", "DSpark")
@pytest.mark.parametrize("plant", [subtle.attention_scale, subtle.residual_after_norm])
def test_a_small_fault_in_a_graph_is_caught_at_start_up_and_by_the_audit(server, monkeypatch, plant):
    subtle.in_graphs(plant, monkeypatch)
    server.set_up_again()
    assert server.state() == ("eager", "graph", "stepped_down", [])

    with_options(server, monkeypatch, audit=1, buckets=[4])
    monkeypatch.setattr("graph_proposer.selfcheck.graphs.GraphCheck._fault", lambda *_: None)
    server.set_up_again()
    server.serve(), server.serve()
    assert server.state() == ("eager", "audit", "passed", [])


@on("experts")
def test_a_fault_that_a_routers_tie_could_explain_counts_once_it_persists(server, log, monkeypatch):
    def louder_experts(meanwhile):
        leave = subtle.faults.Head.leave
        meanwhile.setattr(subtle.faults.Head, "leave", lambda head, x, *rest: leave(head, x * 1.3, *rest))

    subtle.in_graphs(louder_experts, monkeypatch)
    server.set_up_again()
    assert server.state()[0] == "eager" and "states after the experts off by" in log.text

    with_options(server, monkeypatch, audit=2, buckets=[4])
    monkeypatch.setattr("graph_proposer.selfcheck.graphs.GraphCheck._fault", lambda *_: None)
    server.set_up_again()
    audits = metric("audits_total")
    server.serve(), server.serve()
    assert metric("audits_total") - audits == {("skipped",): 7, ("mismatch",): 1}


@on("bfloat16", "experts", "DSpark")
def test_the_audit_lets_other_rounding_pass(server, monkeypatch):
    subtle.in_graphs(subtle.fused_rounding, monkeypatch)
    with_options(server, monkeypatch, audit=1, buckets=[4])
    server.set_up_again()
    audits = metric("audits_total")
    server.serve()
    assert (metric("audits_total") - audits)[("passed",)] > 4 and server.state() == ("replay", "", "passed", [4])
