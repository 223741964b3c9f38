"""After a sleep, a weight reload or a new cache, no graph reads an old address or an old packed copy."""

import pytest
import torch
from graph_proposer.serving.parts import Parts

from graph_proposer.draft.cpu_operators import CpuOperators
from tests.engine import families, models
from tests.engine.harness import engine
from tests.engine.live import live, metric
from tests.support.heads import random_head

pytestmark = pytest.mark.slow

SHARED = {"embed_tokens.weight": "model.embed_tokens.weight", "lm_head.weight": "lm_head.weight"}
OWN = models.without_shared(random_head(draft_vocab_size=models.VOCAB))


def target(name):
    tensors = models.target().tensors
    rolled = {key: tensors[key].roll(shift, 0) for shift, key in enumerate(SHARED.values(), 1)}
    return models.target()._replace(tensors=tensors | (rolled if name == "new" else {}))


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


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("reloads")
    saved = {"old": target("old"), "new": target("new"), "head": OWN}
    return {name: models.save(checkpoint, root / name) for name, checkpoint in saved.items()}


def reload(server, path):
    server.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def captures():
    return metric("captures_total").total()


class TestWithTheDraftPreserved:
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

    def test_packed_copies_are_made_again(self, server, paths, monkeypatch):
        monkeypatch.setattr(Parts, "create_operators", lambda self: CpuOperators())
        server.set_up_again()
        before = captures()
        reload(server, paths["new"])
        assert_replays_right(server, "new")
        assert captures() == before + 2

    def test_a_parameter_that_a_reload_moves(self, server, paths):
        parameter = server.speculator.model.lm_head.weight
        parameter.data = parameter.data.clone()
        reload(server, paths["new"])
        assert_replays_right(server, "new")

    def test_a_new_cache(self, server):
        attention = server.speculator.attentions[0]
        with torch.inference_mode():
            old, attention.kv_cache = attention.kv_cache, torch.zeros_like(attention.kv_cache)
            old.zero_()
        assert_replays_right(server, "old")
        assert attention.kv_cache.any() and not old.any()

    def test_a_new_view_of_the_same_cache_needs_no_new_graphs(self, server, monkeypatch):
        """As on CUDA, where vLLM reserves more than it will use, and narrows the view after capture."""
        attention, before = server.speculator.attentions[0], captures()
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

        old = server.speculator.attentions[0].kv_cache
        with torch.inference_mode(), set_current_vllm_config(server.speculator.vllm_config):
            server.llm.collective_rpc(allocate_again)
        before = captures()
        assert_replays_right(server, "old")
        assert captures() == before and old.isnan().all()


def test_a_derived_tensor_alone_is_no_reason_to_capture_again(tmp_path):
    """Qwen3.5's norms are borrowed as 1 + weight, which is a new tensor each time."""
    folder, _ = families.qwen3_5().save(tmp_path)
    with engine(folder, None, "graph_mtp", {"strict": True}) as llm:
        (speculator,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
        for change, captured in ((0, 2), (0.5, 4)):
            speculator.model.model.norm.weight.data.add_(change)
            llm.collective_rpc(lambda worker: worker.model_runner.on_target_weights_replaced())
            llm.generate({"prompt_token_ids": [1, 2]}, use_tqdm=False)
            assert speculator.counts.captures == captured
