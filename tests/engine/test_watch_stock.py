"""Under a hand-over, stock's rounds are counted and its graphs are held to its eager pass."""

import re
import weakref
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.engine import families, faults
from tests.engine.deepseek import deepseek_v3, plain_attention
from tests.engine.harness import K, run_workload
from tests.engine.live import greedy, live, metric, text
from tests.engine.test_handover import CHECKPOINTS

pytestmark = pytest.mark.slow

FIRST_STEP, LATER_STEPS = "prefill_cudagraph_manager", "decode_cudagraph_manager"
SAMPLED = {"speculative": {"draft_sample_method": "probabilistic"}}


def alone(server):
    return server.serve([(text(20), greedy(60))])


def seeded(server):
    return server.serve([(text(n, n), greedy(10, temperature=2.0, seed=n)) for n in (3, 14, 30)])


def caches(server):
    """Without the null block, which padded rows may write."""
    return server.llm.collective_rpc(lambda worker: [each[1:].clone() for each in worker.model_runner.kv_caches])[0]


@contextmanager
def counting(name):
    """Yields a function for how much that counter has grown."""
    before = metric(name)
    yield lambda: {label: count for (label,), count in (metric(name) - before).items()}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Its folder, and what plain mtp drafts."""
    target, _ = deepseek_v3().save(tmp_path_factory.mktemp("deepseek"))
    with plain_attention(), live(target, None, "mtp") as server:
        plain = SimpleNamespace(target=target, workload=run_workload(server.llm), alone=alone(server))
    assert len(set(plain.workload.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    return plain


def assert_retired_and_right(server, deepseek):
    with counting("audits_total") as audits:
        alone(server)
    assert audits()["mismatch"] == 1 and 7 <= audits()["skipped"] <= 8
    with counting("stock_rounds_total") as rounds:
        again = alone(server)
    assert again.drafts() == deepseek.alone.drafts()
    assert set(rounds()) == {"eager"}
    return again


class TestDeepSeek:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(deepseek):
        with plain_attention(), live(deepseek.target, None, "graph_mtp") as server:
            yield server

    @pytest.fixture
    def server(self, engine):
        engine.llm.collective_rpc(faults.capture_stock_again)
        return engine

    def test_it_drafts_as_plain_mtp_and_only_the_first_rounds_are_audited(self, server, deepseek, log):
        with counting("audits_total") as audits:
            assert run_workload(server.llm).drafts() == deepseek.workload.drafts()
        assert server.state() == ("stock", "this draft architecture", "not_run", [])
        graphs = sum(len(getattr(server.speculator, name).graphs) for name in (FIRST_STEP, LATER_STEPS))
        assert set(audits()) == {"passed"} and 6 <= audits()["passed"] <= 3 * graphs
        assert log.text.count("compares each of stock's graphs") == 1
        alone(server)
        with counting("audits_total") as audits, counting("stock_rounds_total") as rounds:
            run = alone(server)
        assert not audits() and rounds() == {"eager": 1, "full": len(run.report["proposals"]) - 1}

    @pytest.mark.parametrize(
        ("manager", "named"), [(FIRST_STEP, "first step at size 4"), (LATER_STEPS, "later steps at size 1")]
    )
    def test_a_frozen_length_retires_that_graph_alone(self, server, deepseek, log, manager, named):
        server.llm.collective_rpc(faults.freeze_stocks_length, args=(manager,))
        assert_retired_and_right(server, deepseek)
        assert re.findall("retired stock's graph of the (.*), which", log.text) == [named]
        server.llm.collective_rpc(faults.capture_stock_again, kwargs={"pardon": False})  # as a wake on Ascend does
        with counting("stock_rounds_total") as rounds:
            server.serve([(text(20), greedy(5))])
        assert set(rounds()) == {"eager"}

    def test_the_first_rounds_after_an_update_are_audited_and_the_log_counts_them(self, server, log, monkeypatch):
        server.serve([(text(20), greedy(20))])
        monkeypatch.setattr("graph_proposer.serving.metrics.envs.VLLM_LOG_STATS_INTERVAL", 0)
        server.speculator.counts.log_if_due()
        log.clear()
        server.speculator.model.process_weights_after_loading()  # as vLLM ends every update
        with counting("audits_total") as audits:
            server.serve([(text(20), greedy(20))])
        assert audits() == {"passed": 1 + 3}  # a prompt's round replays only the later steps
        assert log.text.count("graph-proposer on stock: stock's rounds {'full': 1}, audits {'passed': 1}.") == 3

    def test_audit_finds_a_fault_that_comes_later(self, server, deepseek, monkeypatch):
        drafter = server.speculator.start_up.stock_drafter
        monkeypatch.setattr(drafter, "_options", type(drafter._options).parse({"audit": 4}))
        alone(server)
        server.llm.collective_rpc(faults.freeze_stocks_length, args=(LATER_STEPS,))
        assert_retired_and_right(server, deepseek)

    def test_a_round_that_is_not_audited_runs_stocks_operators_and_no_others(self, server, monkeypatch):
        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                seen.append(operator)
                return operator(*args, **kwargs or {})

        def operators_of(propose):
            def noted(step):
                if step.input_batch.has_prefill:
                    return propose(step)
                with Operators():
                    return propose(step)

            seen.clear()
            monkeypatch.setattr(drafter, "propose", noted)
            server.serve([(text(20), greedy(5))])
            return list(seen)

        drafter, seen = server.speculator.start_up.stock_drafter, []
        alone(server)
        assert operators_of(drafter.propose) == operators_of(drafter.stock.run) != []

    def test_a_piecewise_round_is_counted(self, server, monkeypatch):
        from vllm.config import CUDAGraphMode

        manager = getattr(server.speculator, FIRST_STEP)
        dispatch = type(manager).dispatch

        def piecewise(self, *args, **kwargs):
            shape = dispatch(self, *args, **kwargs)
            return replace(shape, cg_mode=CUDAGraphMode.PIECEWISE) if self is manager else shape

        monkeypatch.setattr(type(manager), "dispatch", piecewise)
        with counting("stock_rounds_total") as rounds, counting("audits_total") as audits:
            server.serve([(text(20), greedy(5))])
        assert set(rounds()) == {"piecewise"} and not audits()

    def test_a_manager_that_vllm_drops_is_freed(self, server):
        """As after the memory profile, whose graphs must not outlive it."""
        from graph_proposer.serving.watch.graphs import StockGraphs

        speculator = SimpleNamespace(manager=copy(getattr(server.speculator, FIRST_STEP)))
        graphs, manager = StockGraphs(speculator), weakref.ref(speculator.manager)
        speculator.manager = None
        assert graphs.exist and manager() is None

    def test_an_untested_set_up_is_only_counted(self, server, log, monkeypatch):
        from graph_proposer.serving.watch import rewind

        monkeypatch.setitem(rewind._IN_SETTINGS, "watermarking", lambda config: True)
        with counting("stock_rounds_total") as rounds, counting("audits_total") as audits:
            server.serve()
        assert rounds()["full"] and not audits() and "does not compare its graphs under watermarking" in log.text


def test_a_frozen_length_on_one_of_two_ranks(deepseek):
    with plain_attention(), live(deepseek.target, None, "graph_mtp", tensor_parallel_size=2) as server:
        with counting("audits_total") as audits:
            assert alone(server).drafts() == deepseek.alone.drafts()
        assert set(audits()) == {"passed"}
        server.llm.collective_rpc(faults.capture_stock_again)
        server.llm.collective_rpc(faults.freeze_stocks_length, args=(LATER_STEPS, 1))
        run = assert_retired_and_right(server, deepseek)
    assert run.drafts(0) == run.drafts(1)


# The checkpoints, the engine's settings, and a manager whose graphs can be frozen.
SET_UPS = {
    "DeepSeek, sampled drafts in bfloat16": (deepseek_v3, SAMPLED | {"dtype": "bfloat16"}, LATER_STEPS),
    "several modules": (lambda: families.qwen3_5(modules=K), {}, "cudagraph_manager"),
    "EAGLE-3 under LoRA": (families.eagle3, {"enable_lora": True}, FIRST_STEP),
    "a stand-alone draft": (CHECKPOINTS["this draft architecture"], {}, FIRST_STEP),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_auditing_every_round_changes_no_draft_no_seeded_text_and_no_cache(name, tmp_path):
    create, settings, manager = SET_UPS[name]
    pair = create()
    paths = pair.save(tmp_path)
    with plain_attention(), live(*paths, pair.method, **settings) as server:
        expected, expected_caches = [server.serve(), seeded(server)], caches(server)
        expected_random = torch.get_rng_state()
    with plain_attention(), live(*paths, f"graph_{pair.method}", {"audit": 1}, **settings) as server:
        with counting("audits_total") as audits:
            found = [server.serve(), seeded(server)]
        assert server.state()[0] == "stock" and "mismatch" not in audits() and audits()["passed"] >= 8
        assert [(run.texts, run.drafts()) for run in found] == [(run.texts, run.drafts()) for run in expected]
        assert all(map(torch.equal, caches(server), expected_caches)) and torch.get_rng_state().equal(expected_random)

        server.llm.collective_rpc(faults.freeze_stocks_length, args=(manager,))
        with counting("audits_total") as audits:
            alone(server)
        assert audits()["mismatch"] == 1
