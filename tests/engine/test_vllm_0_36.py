"""What vLLM 0.36 added to drafting. The data-parallel ranks' new vote is in test_data_parallel.py."""

import pytest
import torch

from graph_proposer.reasons import HandOver
from tests.engine import families, models
from tests.engine.block_drafts import DRAFTS, STRICT
from tests.engine.harness import K, assert_same_drafts, run_engine, run_workload
from tests.engine.live import live, metric
from tests.engine.sampling import PROBABILISTIC, sampled_run
from tests.support.versions import needs_vllm

pytestmark = [
    needs_vllm("0.36"),
    pytest.mark.next_vllm,
    pytest.mark.slow,
    # The interpreter computes both sides of a select, and numpy warns of the one that is not taken.
    pytest.mark.filterwarnings("ignore:invalid value encountered"),
]


def test_sampled_drafts_follow_the_scale_of_their_temperature(tmp_path):
    folders = families.FAMILIES["EAGLE"]().save(tmp_path)
    scaled = PROBABILISTIC | {"draft_temperature_scale": 0.3}
    texts, drafts, _ = sampled_run(*folders, "graph_eagle", STRICT | {"buckets": [4]}, scaled)
    assert (texts, drafts) == sampled_run(*folders, "eagle", None, scaled)[:2]
    assert drafts != sampled_run(*folders, "eagle", None, PROBABILISTIC)[1]


def test_the_self_check_of_a_block_draft_avoids_the_fused_cache_writes(folders, tmp_path):
    """vLLM turns them on only with FlashInfer. The host has neither kernel, so a check that reaches one fails."""
    from vllm.models.common.ops.draft_context_kv import ContextKVWriter

    draft = DRAFTS["dflash"].to(torch.bfloat16)  # the context's writer takes no other dtype
    with live(folders["target"], models.save(draft, tmp_path), "graph_dflash", STRICT, dtype="bfloat16") as server:
        model = server.speculator.model.model
        writer = model._fused_context_kv_writer = ContextKVWriter()
        for layer in model.layers:
            layer.self_attn.fuse_qknorm_rope_kv_insert = True
        server.set_up_again()
        assert server.state() == ("replay", "", "passed", [1, 4])
        assert model._fused_context_kv_writer is writer
        assert all(layer.self_attn.fuse_qknorm_rope_kv_insert for layer in model.layers)


def test_a_bfloat16_block_draft_beside_a_float16_target_is_left_to_stock(folders, tmp_path):
    draft = DRAFTS["dflash"].to(torch.bfloat16)
    path = models.save(draft._replace(config=draft.config | {"dtype": "bfloat16"}), tmp_path)
    runs = []
    for method in ("graph_dflash", "dflash"):
        with live(folders["target"], path, method, dtype="float16") as server:
            runs.append(server.serve())
    assert runs[0].report["handed_over"] == HandOver.OTHER_DTYPE.label
    assert_same_drafts(*runs)


def test_a_prefill_instance_that_verifies_no_drafts_is_left_to_stock(folders):
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig

    from graph_proposer.engine.handover import reason_in_settings

    speculative = {"method": "graph_eagle3", "model": folders["none"], "num_speculative_tokens": K}
    arguments = EngineArgs(
        folders["target"],
        skip_tokenizer_init=True,
        speculative_config=speculative | {"prefill_skip_draft_verification": True},
        kv_transfer_config=KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_producer"),
    )
    assert reason_in_settings(arguments.create_engine_config()) is HandOver.NO_VERIFICATION


@pytest.mark.parametrize("family", ["MTP, Qwen3.5", "MTP, GLM-4 MoE"])
def test_a_reload_of_the_target_brings_its_new_mtp_head(tmp_path, family):
    """Every tensor changes: the head's own, and those that it shares with the target."""
    old = families.FAMILIES[family]().target
    new = old._replace(tensors={name: tensor.roll(1, 0) for name, tensor in old.tensors.items()})
    new_path = models.save(new, tmp_path / "new")
    stock = run_engine(new_path, None, "mtp")
    with live(models.save(old, tmp_path / "old"), None, "graph_mtp", STRICT) as server:
        captures = metric("captures_total")
        server.llm.collective_rpc("reload_weights", kwargs={"weights_path": new_path})
        assert run_workload(server.llm).drafts() == stock.drafts()
        assert metric("captures_total") == captures
