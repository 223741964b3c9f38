"""Drafts whose layers vLLM splits over several KV cache groups. The cache starts full of NaN, freed blocks too."""

import pytest

from tests.engine import families, models
from tests.engine.block_drafts import SLIDING, STRICT, assert_drafts_as, poison_the_cache_and_steer_acceptance
from tests.engine.harness import engine, run_engine, run_workload
from tests.support.blocks import random_block
from tests.support.heads import Checkpoint
from tests.support.inside import dispatcher_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

MIXED = ["sliding_attention", "full_attention", "sliding_attention"]


def groups_of_layers(worker):
    return list(dispatcher_of(worker.model_runner.speculator).round.cache_groups)


def run_on_groups(target, draft, folder, **options):
    with engine(target, models.save(draft, folder), "graph_dflash", STRICT | options) as llm:
        llm.collective_rpc(poison_the_cache_and_steer_acceptance)
        (groups,) = llm.collective_rpc(groups_of_layers)
        return run_workload(llm), groups


@pytest.mark.parametrize("options", [{}, pytest.param({"backend": "inductor", "buckets": [6]}, marks=pytest.mark.soak)])
def test_sliding_and_full_layers_in_one_draft(folders, tmp_path, options):
    draft = random_block("dflash", **SLIDING | {"layer_types": MIXED}, num_hidden_layers=len(MIXED))
    run, groups = run_on_groups(folders["target"], draft, tmp_path, **options)
    assert groups[0] != groups[1]
    assert_drafts_as(run, draft)


def test_full_layers_beside_a_target_that_alternates(tmp_path):
    """As gpt-oss does. A group has as many layers as the target has of one kind, so the draft's fill several."""
    config, tensors = models.target()
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "sliding_window": 20}
    llama["layer_types"] = ["sliding_attention", "full_attention"] * (models.LAYERS // 2)
    unnormed = {name: x for name, x in tensors.items() if not name.endswith(("q_norm.weight", "k_norm.weight"))}
    target = Checkpoint(config | llama, unnormed)
    draft = random_block("dflash", num_hidden_layers=3)
    run, groups = run_on_groups(models.save(target, tmp_path / "target"), draft, tmp_path / "draft")
    assert len(set(groups)) > 1
    assert_drafts_as(run, draft)


@pytest.mark.soak
def test_a_stepwise_draft_of_both_kinds_drafts_as_stock_does(tmp_path):
    pair = families.eagle3(sliding_window=9, layer_types=MIXED[:2]).save(tmp_path)
    with engine(*pair, "graph_eagle3", STRICT) as llm:
        assert llm.collective_rpc(groups_of_layers) == [[0, 1]]
        ours = run_workload(llm)
    assert ours.drafts() == run_engine(*pair, "eagle3").drafts()
