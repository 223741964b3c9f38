"""vllm-ascend's own graphs under a hand-over: DeepSeek-V3's head with latent attention, and one with ordinary heads."""

import pytest
import torch

from tests.ascend.support.engine import MAX_MODEL_LEN, K, run_engines
from tests.ascend.support.families import widened
from tests.engine import deepseek, families
from tests.engine.live import text
from tests.engine.margins import with_config

ROUNDS = 10  # as in support/watched.py, which only an engine's process may import


def ordinary():
    pair = widened(families.eagle3(layers=1))
    return pair._replace(draft=pair.draft._replace(config=pair.draft.config | {"logit_scale": -1.0}))


def latent():
    """Its head's attention is strong and broad. Over a context it averages out, and over one position it does not."""
    pair, attention = deepseek.deepseek_v3(deepseek.PUBLISHED), "model.layers.2.self_attn"
    pair.target.tensors[f"{attention}.q_b_proj.weight"] *= 0.3
    pair.target.tensors[f"{attention}.o_proj.weight"] *= 2.5
    return with_config(pair, max_position_embeddings=MAX_MODEL_LEN)


PAIRS = {
    "DeepSeek": latent,
    "ordinary": ordinary,
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("watched"), {}
    for name, create in PAIRS.items():
        pair = create()
        target, draft = pair.save(folder / name)
        speculative = {"method": pair.method, "model": draft, "num_speculative_tokens": K}
        job = {
            "model": target,
            "max_num_batched_tokens": 192,  # the stand-in has no chunked prefill for latent attention
            "worker_extension_cls": "tests.ascend.support.watched.Watched",
        }
        job["requests"] = [
            (text(20), 50 if name == "DeepSeek" else 24),
            (text(7, 1), 12),
            (text(3, 2), 5),
        ]  # graphs pad three
        jobs[f"{name}, plain"] = job | {"speculative_config": speculative}
        watched = {"method": f"graph_{pair.method}"}
        jobs[name] = job | {"speculative_config": speculative | watched}
    jobs["DeepSeek"]["then"] = "freeze_stocks_lengths"
    jobs["ordinary"]["then"] = "graph_rules"
    return run_engines(jobs, folder)


@pytest.mark.parametrize("name", PAIRS)
def test_control_rounds_change_no_draft_and_no_cache(engine, name):
    (ours,), (plain,) = engine(name)["ranks"], engine(f"{name}, plain")["ranks"]
    counts = ours["counts so far"]
    assert counts["stock_rounds", "full"] + counts["stock_rounds", "eager"] == ROUNDS
    assert min(counts["stock_rounds", "full"], counts["stock_rounds", "eager"]) >= 3
    assert "tensors were not compared" not in engine(name)["log"]
    assert ours["drafts"][:ROUNDS] == plain["drafts"][:ROUNDS]
    assert len(ours["cache"]) >= 6 and all(part.any() for part in ours["cache"])
    assert all(map(torch.equal, ours["cache"], plain["cache"]))


def test_a_frozen_length_in_latent_attention_is_caught(engine):
    sound, faulty, *_, last = waves = engine("DeepSeek")["then"]
    assert all(wave["texts"] == sound["texts"] for wave in waves)
    assert last["metrics"]["graph_proposer_audits_total"]["mismatch"] == 1
    assert last["rounds"] == sound["rounds"] < faulty["rounds"]
    assert "retired stock's graphs" in engine("DeepSeek")["log"]


def test_what_vllm_ascend_demands_of_a_drafts_graphs(engine):
    assert engine("ordinary")["then"] == {
        "as it is": {"heeds_enforce_eager"},
        "expert offload": {"heeds_enforce_eager", "needs_enforce_eager"},
        "split o_proj": {"heeds_enforce_eager", "needs_graphs"},
        "split lm_head": {"heeds_enforce_eager", "ties_data_parallel_ranks"},
    }
