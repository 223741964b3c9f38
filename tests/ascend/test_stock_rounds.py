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
            (text(20), 50 if name == "DeepSeek" else 24),
            (text(7, 1), 12),
            (text(3, 2), 5),
        ]  # graphs pad three
        jobs[f"{name}, plain"] = job | {"speculative_config": speculative}
        watched = {"method": f"graph_{pair.method}"}
        jobs[name] = job | {"speculative_config": speculative | watched}
    return run_engines(jobs, folder)


@pytest.mark.parametrize("name", PAIRS)
def test_stocks_rounds_are_counted_and_change_no_draft_and_no_cache(engine, name):
    (ours,), (plain,) = engine(name)["ranks"], engine(f"{name}, plain")["ranks"]
    counts = ours["counts so far"]
    assert counts["stock_rounds", "full"] == ROUNDS - 1
    assert ours["drafts"][:ROUNDS] == plain["drafts"][:ROUNDS]
    assert all(map(torch.equal, ours["cache"], plain["cache"]))
