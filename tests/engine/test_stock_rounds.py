"""Under a hand-over, stock's rounds are counted, and sound graphs are proven."""

import weakref
from collections import Counter
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from graph_proposer.serving.control.trial import Trial
from tests.engine.deepseek import deepseek_v3, plain_attention
from tests.engine.harness import run_workload
from tests.engine.live import greedy, live, metric, text

pytestmark = pytest.mark.slow

FIRST_STEP = "prefill_cudagraph_manager"


def alone(server):
    return server.serve([(text(20), greedy(60))])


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
        plain = SimpleNamespace(target=target, workload=run_workload(server.llm))
    assert len(set(plain.workload.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    return plain


class TestDeepSeek:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(deepseek):
        with plain_attention(), live(deepseek.target, None, "graph_mtp") as server:
            yield server

    def test_it_drafts_as_plain_mtp_and_each_round_is_counted(self, server, deepseek):
        assert run_workload(server.llm).drafts() == deepseek.workload.drafts()
        assert server.state() == ("stock", "this draft architecture", "not_run", [])
        with counting("stock_rounds_total") as rounds:
            run = alone(server)
        assert set(rounds()) == {"eager", "full"} and sum(rounds().values()) == len(run.report["proposals"])

    def test_the_log_counts_the_rounds(self, server, log, monkeypatch):
        monkeypatch.setattr("vllm.envs.VLLM_LOG_STATS_INTERVAL", 0)
        server.serve([(text(20), greedy(20))])
        assert "graph-proposer on stock: stock's rounds {'full': 1}" in log.text

    def test_a_round_adds_one_copy_to_stocks_operators(self, server, monkeypatch):
        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                if not operator.is_view:
                    seen.append(str(operator))
                return operator(*args, **kwargs or {})

        def operators_of(propose):
            def noted(step):
                if step.has_prefill:
                    return propose(step)
                seen.append("round")
                with Operators():
                    return propose(step)

            seen.clear()
            monkeypatch.setattr(drafter, "propose", noted)
            server.serve([(text(20), greedy(5))])
            return Counter(seen)

        drafter, seen = server.speculator.proposer, []
        server.speculator.model.process_weights_after_loading()  # as vLLM ends every update
        monkeypatch.setattr(Trial, "one_in", 10**9)  # so that every round is in the graph arm
        server.speculator.reset_state()
        ours, stocks = operators_of(drafter.propose), operators_of(drafter.stock.propose)
        assert ours - stocks == {"aten.copy_.default": ours["round"]} and not stocks - ours
        server.speculator.reset_state()

    def test_sound_graphs_are_proven(self, server, log, monkeypatch):
        """With a wide margin, or it would take thousands of rounds."""
        monkeypatch.setattr("graph_proposer.serving.control.evidence.MARGIN", 0.5)
        server.speculator.reset_state()
        with counting("audits_total") as audits, counting("control_rows_total") as rows:
            for _ in range(3):
                server.serve([(text(length, length), greedy(70)) for length in (3, 5, 8, 9)])
        assert audits() == {"passed": 1} and min(rows()["graph"], rows()["control"]) > 40
        assert "has proven stock's graphs" in log.text and "one round in 64 is an eager control" in log.text

    def test_a_piecewise_round_is_counted(self, server, monkeypatch):
        from vllm.config import CUDAGraphMode

        manager = getattr(server.speculator, FIRST_STEP)
        dispatch = type(manager).dispatch

        def piecewise(self, *args, **kwargs):
            shape = dispatch(self, *args, **kwargs)
            return replace(shape, cg_mode=CUDAGraphMode.PIECEWISE) if self is manager else shape

        monkeypatch.setattr(type(manager), "dispatch", piecewise)
        server.speculator.reset_state()
        with counting("stock_rounds_total") as rounds:
            server.serve([(text(20), greedy(20))])
        assert set(rounds()) == {"piecewise", "eager"}, "a control round goes without piecewise graphs too"

    def test_a_manager_that_vllm_drops_is_freed(self, server):
        """As after the memory profile, whose graphs must not outlive it."""
        from graph_proposer.engine.stock_graphs import VllmGraphs

        speculator = SimpleNamespace(manager=copy(getattr(server.speculator, FIRST_STEP)))
        platform = SimpleNamespace(stock_has_graphs=True, stock_can_capture=True)
        graphs = VllmGraphs(speculator, platform, capture=lambda: None)
        manager = weakref.ref(speculator.manager)
        graphs.capture()
        speculator.manager = None
        assert graphs.buckets and manager() is None
