"""`tune`'s search and its rivals on tiny models: what it replays is what a server would do. No time is measured."""

import json
import os
import shlex
import subprocess
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.engine import families, models
from tests.engine.families import FAMILIES
from tests.engine.tuning import run_tune, scored_as
from tests.support.blocks import random_block
from tests.support.examples import users_environment

pytestmark = pytest.mark.slow

FLAGS = shlex.split(
    "--dtype float32 --max-num-seqs 2 --kv-cache-memory-bytes 8M --block-size 16 --max-model-len 256 "
    "--temperature 0 --max-tokens 20 --batch 1 --turns 1 --json"
)
REPLAY = "-sc.speculator_options.backend", "replay"
SHARED = "-sc.speculator_options.history", "shared"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its next token follows from its last. So the "edits" hold their own answers, and the "forms" share one."""
    checkpoint, folder = models.target(), tmp_path_factory.mktemp("target")
    prompts = {
        "chat": [[1, 2, 3]],
        "edits": [[*models.chain(checkpoint, 40, 14), 40]],
        "forms": [[5, 60], [6, 60], [7, 60]],
    }
    records = [{"category": kind, "model": "M", "prompt": each} for kind in prompts for each in prompts[kind]]
    (folder / "prompts.json").write_text(json.dumps(records))
    return models.save_with_tokenizer(
        checkpoint._replace(config=checkpoint.config | {"max_position_embeddings": 256}), folder
    )


def tune(target, *more):
    with scored_as(verified_draft=0.005):
        return json.loads(run_tune(target, *more, "--prompts", f"{target}/prompts.json", *FLAGS))


def lengths(report):
    return {kind["name"]: kind["tokens_per_round"] for kind in report["batches"][0]["kinds"]}


@contextmanager
def replays_held_to_real_runs():
    """Yields the methods that were confirmed, once each has given every kind the very rounds that the search did."""
    from graph_proposer.cli.tune.measure import Contest

    confirm, methods = Contest._confirm, []

    def checked(contest, estimate):
        finalist = confirm(contest, estimate)
        for real, replayed in zip(finalist.contender.traffic, estimate.traffic, strict=True):
            assert real.lengths == pytest.approx(replayed.lengths[: len(real.lengths)]), real.name
        methods.append(estimate.method)
        return finalist

    with patch.object(Contest, "_confirm", checked):
        yield methods


def test_it_finds_a_short_head_and_a_long_lookup_that_beat_both_rivals(target, tmp_path):
    head = models.perfect_head()
    head.tensors["embed_tokens.weight"][::2] *= -1  # so that it is wrong after every other token
    with replays_held_to_real_runs() as confirmed:
        report = tune(target, models.save(head, tmp_path), *REPLAY, "-k", "7", *SHARED)
    assert confirmed == ["graph_eagle3", "eagle3"]
    ours, stock, suffix = report["contenders"]
    assert (report["winner"], suffix["method"]) == ("graph_eagle3", "suffix")
    config = report["speculative_config"]
    assert config["speculator_options"]["head_steps"] < config["num_speculative_tokens"]
    assert (
        config["speculator_options"]["history"] == "shared" and "speculator_options" not in stock["speculative_config"]
    )
    assert all(lengths(ours)[kind] > 1.2 * lengths(stock)[kind] for kind in ("edits", "forms"))
    assert lengths(ours)["chat"] > lengths(suffix)["chat"]


def test_without_history_suffix_wins_where_answers_repeat(target, folders):
    report = tune(target, folders["none"], *REPLAY, "-k", "3", "-sc.speculator_options.lookup", "4")
    assert report["speculative_config"] == {"method": "suffix", "num_speculative_tokens": 3}
    assert "cache_salt" in " ".join(report["notes"])
    ours = report["contenders"][0]
    assert "history" not in json.dumps(ours) and lengths(ours)["forms"] < 1.1 and lengths(report)["forms"] > 1.5
    assert lengths(report)["chat"] < 1.1, "no answer may be known before it is asked for"


@pytest.mark.soak
def test_a_block_draft_keeps_its_trained_length(target, tmp_path):
    head = models.save(random_block("dflash", block_size=4), tmp_path)
    with replays_held_to_real_runs():
        report = tune(target, head, *REPLAY, "-k", "7", "--no-rivals", "--max-loss", "100", *SHARED)
    config = report["speculative_config"]
    assert (config["num_speculative_tokens"], config["speculator_options"]["head_steps"]) == (7, 3)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("pair", "flags"),
    [
        (families.eagle, ""),
        (families.qwen3_5, "-sc.enable_adaptive_verification true"),
        (FAMILIES["draft model, Llama"], ""),
        (families.eagle3, "-pp 2"),
        (families.eagle3, "-tp 2 --enable-lora"),
        (families.eagle3, "--no-async-scheduling --max-num-batched-tokens 8 -sc.draft_sample_method probabilistic"),
    ],
    ids=["EAGLE", "MTP, adaptive", "a draft model", "a pipeline", "a hand-over", "chunks"],
)
def test_the_replay_is_exact_for(target, tmp_path, pair, flags):
    method, checkpoint, draft = pair()
    folder = models.save_with_tokenizer(checkpoint, tmp_path / "target")
    head = [models.save(draft, tmp_path / "draft")] if draft else []
    own = "--prompts", f"{target}/prompts.json", "--method", method, "-k", "3", "--no-rivals", "--max-model-len", "96"
    with scored_as(verified_draft=0, head_step=0), replays_held_to_real_runs() as confirmed:
        report = json.loads(run_tune(folder, *head, *FLAGS, *own, *REPLAY, *SHARED, *flags.split()))
    assert confirmed == [f"graph_{method}"] and report["pays"]
    assert ("enable_adaptive_verification" in report["speculative_config"]) == ("adaptive" in flags)


@pytest.mark.soak
def test_an_mtp_head_of_several_modules_makes_all_k_and_is_judged_by_a_real_run(target, tmp_path):
    folder = models.save_with_tokenizer(families.qwen3_5(modules=3).target, tmp_path)
    own = "--prompts", f"{target}/prompts.json", "-k", "3", "--no-rivals", "--max-model-len", "96"
    with scored_as(verified_draft=0, head_step=0):
        report = json.loads(run_tune(folder, *FLAGS, *own))
    assert report["speculative_config"]["num_speculative_tokens"] == 3
    assert "head_steps" not in json.dumps(report["speculative_config"])
    by_k = [row["tokens_per_round"] for row in report["batches"][0]["by_k"]]
    assert by_k[1] == pytest.approx(1 + report["acceptance"][0], rel=0.1) and by_k == sorted(set(by_k))


def test_a_rival_that_fails_is_named_and_the_rest_is_kept(target, folders):
    from graph_proposer.cli.tune import trial

    run_trial = trial.run_trial

    def ours_only(plan):
        if not plan.line.speculative["method"].startswith("graph_"):
            raise RuntimeError("no such kernel")
        return run_trial(plan)

    with patch.object(trial, "run_trial", ours_only):
        report = tune(target, folders["all"], *REPLAY, "-k", "1", "--num-prompts", "1")
    assert report["winner"] == "graph_eagle3"
    assert "Stock's suffix is not in the comparison. no such kernel" in report["notes"]


def test_with_no_head_it_tunes_suffix(target):
    """The line is one that an earlier run would have printed."""
    config = {"method": "suffix", "num_speculative_tokens": 1, "suffix_decoding_corpus_tokens": 0}
    report = tune(target, "--speculative-config", json.dumps(config), "--num-prompts", "1", "--max-loss", "100")
    assert len(report["contenders"]) == 1 and report["speculative_config"] == config
    assert "The model has no head" in " ".join(report["notes"])


def test_an_engines_process_gives_back_its_result_its_error_or_its_death():
    from graph_proposer.cli.tune.trial import in_own_process

    assert in_own_process(os.path.realpath, "/proc/self") != os.path.realpath("/proc/self")
    with pytest.raises(ValueError, match="invalid literal"):
        in_own_process(int, "x")
    with pytest.raises(ValueError, match="process died"):
        in_own_process(os._exit, 1)


@pytest.mark.soak
def test_as_a_user_runs_it(target, folders):
    """Each of the four engines has a process of its own, and is really timed."""
    command = ["graph-proposer", "tune", target, folders["some"], "--prompts", f"{target}/prompts.json", "-k", "3"]
    run = subprocess.run([*command, *FLAGS, *REPLAY], env=users_environment(), stdout=subprocess.PIPE, check=True)
    contenders = json.loads(run.stdout)["contenders"]
    assert [each["method"] for each in contenders] == ["graph_eagle3", "eagle3", "suffix"]
    assert all(each["acceptance"][0] > 0.2 for each in contenders)
