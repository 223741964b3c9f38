"""`tune` on vLLM's CPU backend, where a request verifies only some of its k drafts."""

import json
from unittest.mock import patch

import pytest

from graph_proposer.cli.tune.measure import Contest
from graph_proposer.engine.commands.tune_engine import TuneEngine
from tests.engine import models
from tests.engine.heads import HEADS
from tests.engine.tuning import run_tune, scored_as

FLAGS = ["--dtype", "float32", "--max-model-len", 256, "--block-size", 32, "--kv-cache-memory-bytes", 8 << 20]
FLAGS += ["--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}', "--max-num-seqs", 2]
FLAGS += ["--batch", 1, "--turns", 1, "--max-tokens", 60, "--temperature", 0, "-k", 11, "--no-rivals", "--json"]
FLAGS += ["-sc.speculator_options.head_steps", 1, "-sc.speculator_options.lookup", 2]


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder, checkpoint = tmp_path_factory.mktemp("tune"), models.target()
    config = checkpoint.config | {"max_position_embeddings": 256}
    target = models.save_with_tokenizer(checkpoint._replace(config=config), folder / "target")
    # The target's next token follows from its last, so the first two prompts hold the start of their own answers.
    prompts = [[*models.chain(checkpoint, first, 30), first] for first in (40, 60)] + [[1, 2, 3]]
    (folder / "prompts.json").write_text(json.dumps([{"model": "M", "prompt": each} for each in prompts]))
    return target, models.save(HEADS["none"], folder / "head"), "--prompts", folder / "prompts.json", *FLAGS


def test_its_replay_verifies_as_many_drafts_as_the_server(arguments):
    """Each verified draft costs a set share of a step, so a round's cost shows how many `tune` expects."""
    confirm, step, served = Contest._confirm, TuneEngine._complete, []

    def counting(engine, *args):
        for index, request, tokens in step(engine, *args):
            served.append(request.spec_decode_metrics)
            yield index, request, tokens

    def confirm_and_count(contest, estimate):
        with patch.object(TuneEngine, "_complete", counting):
            return confirm(contest, estimate)

    with scored_as(verified_draft=0.02), patch.object(Contest, "_confirm", confirm_and_count):
        last = json.loads(run_tune(*arguments))["batches"][0]["by_k"][-1]
    verified = sum(each.num_verified_tokens for each in served) / sum(sum(each.histogram) for each in served)
    assert 1 < verified < last["k"] - 1
    assert (last["target_ms"] - 1) / 0.02 == pytest.approx(verified, rel=0.1)  # the scheduler shortens the last drafts


def test_a_timed_round_verifies_all_k(arguments):
    time_round, widths = TuneEngine.time_round, {}

    def watched(engine, k):
        cost = time_round(engine, k)
        widths[k or 0] = {len(request.spec_token_ids) for request in engine._scheduler.running}
        return cost

    with patch.object(TuneEngine, "time_round", watched):
        run_tune(*arguments)
    assert 11 in widths and all(width == {k} for k, width in widths.items())
