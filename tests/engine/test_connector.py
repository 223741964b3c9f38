"""Prefill in one engine and decode in another, with the draft's cache passed between them by a KV connector."""

import pytest

from tests.engine import families, models
from tests.engine.harness import run_workload
from tests.engine.wiring import assert_served, strict_engine
from tests.support.heads import random_head

pytestmark = pytest.mark.slow

PROMPTS = [list(range(start, start + length)) for start, length in ((0, 37), (50, 20), (100, 34))]
WAVES = [[(prompt, 10) for prompt in PROMPTS]]
DRAFTS = {
    "one layer": (lambda: families.Pair("eagle3", models.target(), random_head()), 1),
    "two layers": (families.FAMILIES["EAGLE-3, two layers"], 2),
    "stand-alone": (families.FAMILIES["draft model, Qwen3"], 3),
}


@pytest.mark.parametrize("name", DRAFTS)
def test_drafts_are_right_on_a_context_that_arrived_by_transfer(name, tmp_path):
    from tests.engine.connector import RecordingConnector

    create, num_layers = DRAFTS[name]
    pair = create()
    saved = pair.save(tmp_path)
    settings = {"max_num_batched_tokens": 96, "enable_prefix_caching": False}
    with strict_engine(*saved, pair.method, **settings) as llm:
        stock = run_workload(llm, WAVES)

    settings["kv_transfer_config"] = {
        "kv_connector": "RecordingConnector",
        "kv_connector_module_path": RecordingConnector.__module__,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "transfers")},
    }
    for transferred in (0, 32 + 16 + 32):
        RecordingConnector.calls.clear()
        with strict_engine(*saved, f"graph_{pair.method}", **settings) as llm:
            (layers,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.draft_attn_layer_names)
            run = assert_served(run_workload(llm, WAVES))
        assert run.cached_tokens == transferred
        assert run.drafts() == stock.drafts()

        steps = [calls for calls in RecordingConnector.calls if calls]
        assert len(layers) == num_layers and len(steps) == len(run.report["steps"])
        for calls in steps:
            assert all([hook for hook, x in calls if x == layer] == ["wait", "save"] for layer in layers)
