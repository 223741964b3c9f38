"""After a sleep, a weight reload or a new cache, no graph reads an old address or an old packed copy."""

import pytest
import torch

from graph_proposer.round.operators.cpu import CpuOperators
from tests.engine import families, faults, models
from tests.engine.harness import run_engine, run_workload
from tests.engine.live import live, metric
from tests.engine.reloads import OWN, SHARED, load, paths as paths, reload, target
from tests.support.heads import random_head
from tests.support.inside import attentions_of

pytestmark = pytest.mark.slow


def assert_replays_right(server, name):
    """With the embedding and the output layer of that target."""
    replays, shared = metric("replays_total"), {ours: target(name).tensors[its] for ours, its in SHARED.items()}
    server.serve().assert_matches_reference(OWN._replace(tensors=OWN.tensors | shared))
    assert set(metric("replays_total") - replays) == {("1",), ("4",)} and server.state() == (
        "replay",
        "",
        "passed",
        [1, 4],
    )


def captures():
    return metric("captures_total").total()


class TestAHeadThatSharesLayers:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(paths):
        with live(paths["old"], paths["head"], enable_sleep_mode=True) as server:
            yield server

    @pytest.fixture
    def server(self, engine, paths):
        reload(engine, paths["old"])
        engine.set_up_again()
        engine.serve()
        return engine

    @pytest.mark.parametrize("level", [1, 2])
    def test_sleep_and_wake_need_no_new_graphs(self, server, paths, level):
        before, drafts = captures(), server.serve().drafts()
        server.llm.sleep(level=level)
        server.llm.wake_up()
        if level == 2:
            reload(server, paths["old"])
        assert server.serve().drafts() == drafts
        assert captures() == before

    def test_graphs_see_shared_weights_that_are_reloaded_in_place(self, server, paths):
        before = captures()
        reload(server, paths["new"])
        assert_replays_right(server, "new")
        assert captures() == before

    def test_packed_copies_follow_in_place(self, server, paths, monkeypatch):
        monkeypatch.setattr(faults.OPERATORS_FOR, lambda *args: CpuOperators())
        server.set_up_again()
        before = captures()
        reload(server, paths["new"])
        assert_replays_right(server, "new")
        load(server, "get_model", target("old"))  # as a framework does, with no word to vLLM
        assert_replays_right(server, "old")
        assert captures() == before

    def test_a_parameter_that_a_reload_moves(self, server, paths):
        parameter = server.speculator.model.lm_head.weight
        parameter.data = parameter.data.clone()
        reload(server, paths["new"])
        assert_replays_right(server, "new")

    def test_a_new_cache(self, server):
        attention = attentions_of(server.speculator)[0]
        with torch.inference_mode():
            old, attention.kv_cache = attention.kv_cache, torch.zeros_like(attention.kv_cache)
            old.zero_()
        assert_replays_right(server, "old")
        assert attention.kv_cache.any() and not old.any()

    def test_a_new_view_of_the_same_cache_needs_no_new_graphs(self, server, monkeypatch):
        """As on CUDA, where vLLM reserves more than it will use, and narrows the view after capture."""
        attention, before = attentions_of(server.speculator)[0], captures()
        monkeypatch.setattr(attention, "kv_cache", attention.kv_cache[:-1])
        assert_replays_right(server, "old")
        assert captures() == before

    def test_a_cache_that_vllm_allocates_again(self, server):
        """As on a device, where graphs are first captured over a small cache to measure their memory."""

        def allocate_again(worker):
            runner = worker.model_runner
            old.fill_(torch.nan)
            worker.initialize_from_config([runner.kv_cache_config])
            runner.capture_model()

        from vllm.config import set_current_vllm_config

        old = attentions_of(server.speculator)[0].kv_cache
        with torch.inference_mode(), set_current_vllm_config(server.speculator.vllm_config):
            server.llm.collective_rpc(allocate_again)
        before = captures()
        assert_replays_right(server, "old")
        assert captures() == before and old.isnan().all()


@pytest.mark.soak
def test_a_new_head_on_the_default_backend(folders, tmp_path):
    """The first fits bfloat16, and is packed in half the room. The second does not, and gets the same graph."""
    narrow, wide = random_head(seed=1).to(torch.bfloat16).to(torch.float32), random_head(seed=2)
    options = {"backend": "auto", "buckets": [6], "strict": True}
    with live(folders["target"], models.save(narrow, tmp_path), options=options) as server:
        before = captures()
        for head in (wide, narrow):
            load(server, "get_draft_model", head)
            server.serve().assert_matches_reference(head)
        assert captures() == before and server.state() == ("inductor", "", "passed", [6])


def test_norms_that_are_borrowed_as_one_plus_their_weight(tmp_path, monkeypatch):
    old = families.qwen3_5()
    new = old.target.tensors | {
        name: -3 * x for name, x in old.target.tensors.items() if "mtp" in name and "norm" in name
    }
    new, hooks = old.target._replace(tensors=new), []
    stock = run_engine(models.save(new, tmp_path / "new"), None, "mtp")
    draft_class = "vllm.model_executor.models.qwen3_5_mtp.Qwen3_5MTP"
    monkeypatch.setattr(f"{draft_class}.refresh_derived_weights", lambda self: hooks.append(1), raising=False)
    with live(*old.save(tmp_path), "graph_mtp", {"strict": True}) as server:
        before = captures()
        load(server, "get_draft_model", new)
        assert run_workload(server.llm).drafts() == stock.drafts() and captures() == before
        server.llm.collective_rpc(lambda worker: worker.model_runner.on_target_weights_replaced())
    assert hooks == [1], "the model's own hook was replaced"


def test_sleep_keeps_the_draft_under_a_hand_over(tmp_path):
    target, _ = families.qwen3_5(modules=3).save(tmp_path)
    with live(target, None, "graph_mtp", enable_sleep_mode=True) as server:
        drafts = server.serve().drafts()
        server.llm.sleep(level=2)
        server.llm.wake_up()
        reload(server, target)
        assert server.serve().drafts() == drafts and server.state()[0] == "stock"
