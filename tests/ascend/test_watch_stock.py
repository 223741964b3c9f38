"""vllm-ascend's own graphs under a hand-over: DeepSeek-V3's head with latent attention, and one with ordinary heads."""

import pytest
import torch

from tests.ascend.support.engine import MAX_MODEL_LEN, K, run_engines
from tests.ascend.support.families import widened
from tests.engine import deepseek, families
from tests.engine.live import text
from tests.engine.margins import with_config

SOUND_ROUNDS = 10  # as in support/watched.py, which only an engine's process may import


def ordinary():
    pair = widened(families.eagle3(layers=1))
    return pair._replace(draft=pair.draft._replace(config=pair.draft.config | {"logit_scale": -1.0}))


PAIRS = {
    "DeepSeek": lambda: with_config(deepseek.deepseek_v3(deepseek.PUBLISHED), max_position_embeddings=MAX_MODEL_LEN),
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
            "worker_extension_cls": "tests.ascend.support.watched.Watched",
        }
        job["requests"] = [
            (text(20), 80 if name == "DeepSeek" else 24),
            (text(7, 1), 12),
            (text(3, 2), 5),
        ]  # graphs pad three
        jobs[f"{name}, plain"] = job | {"speculative_config": speculative}
        watched = {"method": f"graph_{pair.method}", "speculator_options": {"audit": 1}}
        jobs[name] = job | {"speculative_config": speculative | watched}
    return run_engines(jobs, folder)


@pytest.mark.parametrize("name", PAIRS)
def test_auditing_every_round_changes_no_draft_and_no_cache(engine, name):
    (ours,), (plain,) = engine(name)["ranks"], engine(f"{name}, plain")["ranks"]
    counts = ours["counts while sound"]
    assert counts["audits", "passed"] >= counts["stock_rounds", "full"] == SOUND_ROUNDS - 1
    assert ours["drafts"][:SOUND_ROUNDS] == plain["drafts"][:SOUND_ROUNDS]
    assert all(map(torch.equal, ours["cache"], plain["cache"]))


@pytest.mark.parametrize("name", PAIRS)
def test_a_frozen_length_retires_the_graph(engine, name):
    run, plain = engine(name), engine(f"{name}, plain")
    assert run["ranks"][0]["counts"]["audits", "mismatch"] == 1 and run["texts"] == plain["texts"]
    assert "retired stock's graph of the later steps" in run["log"] and "of the first step" not in run["log"]
