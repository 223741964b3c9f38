"""Every family's draft tokens against the stock speculator's. `strict` turns any step down into a failure."""

from functools import cache

import pytest

from tests.engine import families
from tests.engine.families import FAMILIES
from tests.engine.harness import K, assert_same_drafts, engine, run_engine, run_workload
from tests.engine.live import live

pytestmark = pytest.mark.slow

ONE_OF_EACH = ["EAGLE-3, two layers", "EAGLE", "MTP, GLM-4 MoE", "MTP, Qwen3.5", "draft model, Qwen3"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def saved(family):
        pair = FAMILIES[family]()
        return *pair.save(tmp_path_factory.mktemp("family")), pair.method

    def ours(family, options=None, **settings):
        target, draft, method = saved(family)
        return run_engine(target, draft, f"graph_{method}", {"strict": True} | (options or {}), **settings)

    ours.stock = cache(lambda family: run_engine(*saved(family)))
    return ours


def assert_replayed(run):
    steady = [step for step in run.report["steps"] if step["steady"] and step["num_reqs"] <= 4]
    assert len(steady) > 5 and all((step["replays"], step["fallbacks"]) == (1, 0) for step in steady)


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_equal_stocks(run, family):
    ours, stock = run(family), run.stock(family)
    assert len(set(stock.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    assert ours.drafts() == stock.drafts()
    assert_replayed(ours)


@pytest.mark.parametrize("draft_ranks", [1, 2])
@pytest.mark.parametrize("family", [*ONE_OF_EACH, "draft model, Llama"])
def test_two_ranks_draft_as_one_does(run, family, draft_ranks):
    ours = run(family, tensor_parallel_size=2, speculative={"draft_tensor_parallel_size": draft_ranks})
    assert ours.drafts(0) == ours.drafts(1)
    assert_same_drafts(ours, run.stock(family))
    assert_replayed(ours)


def test_on_inductor(run):
    """Experts, gates, query norms and a partial rotation. The core's tests compile several layers."""
    ours = run("MTP, Qwen3.5 MoE", {"backend": "inductor", "buckets": [6]})
    assert ours.drafts() == run.stock("MTP, Qwen3.5 MoE").drafts()
    assert_replayed(ours)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_bfloat16_passes_the_self_check(run, family):
    assert_replayed(run(family, dtype="bfloat16"))


def speculator_class(*args, **settings):
    with engine(*args, **settings) as llm:
        return llm.collective_rpc(lambda worker: type(worker.model_runner.speculator))[0]


def test_an_alias_of_mtp_takes_the_prefix(tmp_path):
    folders = families.mimo().save(tmp_path)
    assert speculator_class(*folders, "graph_deepseek_mtp").__name__ == "GraphMTPSpeculator"


def test_multi_module_mtp_drafts_as_stock_does_and_says_so(tmp_path):
    target, _ = families.mimo(modules=K).save(tmp_path)
    with live(target, None, "graph_mtp") as server:
        ours = run_workload(server.llm)
        assert server.state() == ("stock", "drafts that need MultiModuleMTPSpeculator", "not_run", [])
    assert ours.drafts() == run_engine(target, None, "mtp").drafts()
