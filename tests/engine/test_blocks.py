"""Block drafts inside real vLLM, against the reference and against the stock speculator."""

import json
import os
from functools import cache
from unittest.mock import patch

import pytest
import torch

from graph_proposer.cli import main
from graph_proposer.cli.bench.timing import Stopwatch
from graph_proposer.round.dispatcher import Dispatcher
from tests.engine import models
from tests.engine.block_drafts import (
    DRAFTS,
    REDUCED,
    STRICT,
    assert_drafts_as,
    poison_the_cache_and_steer_acceptance,
)
from tests.engine.harness import MAX_MODEL_LEN, K, engine, run_workload
from tests.engine.live import metric, text
from tests.engine.sampling import PROBABILISTIC, sampled_run
from tests.support.blocks import TARGET_LAYERS, BlockReference, in_speculators_format, random_block
from tests.support.heads import Checkpoint

# The interpreter computes both sides of a select, and numpy warns of the one that is not taken.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

MASK_EMBEDDING = torch.randn(models.HIDDEN, generator=torch.Generator().manual_seed(0))


def method_of(name):
    return name.partition(",")[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}
    for name, draft in DRAFTS.items():
        folder = tmp_path_factory.mktemp("block")
        folders[name] = models.save(in_speculators_format(draft) if "speculators" in name else draft, folder)
        if "mask file" in name:
            torch.save(MASK_EMBEDDING, folder / "mask_embedding.pt")
    return folders


def run_steered(target, draft, method, options=None, waves=None, **settings):
    with engine(target, draft, method, STRICT | (options or {}), **settings) as llm:
        llm.collective_rpc(poison_the_cache_and_steer_acceptance)
        return run_workload(llm, waves)


@pytest.fixture(scope="module")
def shared(folders, saved):
    return cache(lambda name, prefix="graph_": run_steered(folders["target"], saved[name], prefix + method_of(name)))


def assert_same_drafts(run, other):
    """Where the block ends within the length limit. Past it stock cuts the block, and writes over its own context."""
    ours, theirs = ({key: x for key, x in r.drafts().items() if len(key) + K <= MAX_MODEL_LEN} for r in (run, other))
    both = ours.keys() & theirs.keys()
    assert len(both) >= 0.9 * len(theirs) > 20
    assert {key: ours[key] for key in both} == {key: theirs[key] for key in both}


@pytest.mark.parametrize("name", DRAFTS)
@pytest.mark.next_vllm
def test_drafts_equal_the_reference_and_stock(shared, name):
    assert_drafts_as(shared(name), DRAFTS[name], mask_embedding=MASK_EMBEDDING if "mask file" in name else None)
    assert_same_drafts(shared(name), shared(name, ""))


@pytest.mark.parametrize("name", DRAFTS)
def test_the_workload_reaches_rejections_chunks_cache_hits_and_the_limit(shared, name):
    run = shared(name)
    assert {proposal.num_rejected for proposal in run.report["proposals"]} == set(range(K + 1))
    assert run.report["fallbacks"] >= {"mixed_batch", "chunked_prefill", "oversize_batch"}
    assert run.cached_tokens >= 32 and max(map(len, run.drafts())) > MAX_MODEL_LEN - K


def test_a_steady_round_is_one_replay_and_no_host_sync(shared):
    """The recorder runs every propose of ours under forbid_host_sync."""
    for name in ("dflash", "dspark"):
        report = shared(name).report
        fitting = [step for step in report["steps"] if step["steady"] and step["num_reqs"] <= 4]
        assert len(fitting) > 3 and report["buckets"] == [1, 4]
        assert all((step["replays"], step["fallbacks"]) == (1, 0) for step in fitting)


def test_the_target_gives_the_outputs_of_the_layers_that_the_trainer_named(shared, folders):
    from transformers import AutoModelForCausalLM

    target = AutoModelForCausalLM.from_pretrained(folders["target"])
    for name in DRAFTS:
        run = shared(name)
        first = run.report["proposals"][0]
        tokens = run.texts[first.request_id.split("-")[0]][: len(first.states)]
        with torch.no_grad():
            outputs = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1:]
        torch.testing.assert_close(first.states, torch.cat([outputs[layer][0] for layer in TARGET_LAYERS], -1))


@pytest.mark.parametrize("name", ["dflash, speculators", "dspark"])
def test_preemption_with_a_token_budget_below_all_requests_blocks(folders, saved, name):
    small = {"num_gpu_blocks_override": 8 if name == "dspark" else 13, "max_num_batched_tokens": 14}
    small |= {"enable_prefix_caching": False, "scheduler_reserve_full_isl": False, "async_scheduling": False}
    waves = [[(text(length, length), 36) for length in (12, 17, 20, 23)]]
    run, stock = (
        run_steered(folders["target"], saved[name], prefix + method_of(name), {"buckets": [4]}, waves, **small)
        for prefix in ("graph_", "")
    )
    proposals = run.report["proposals"]
    starts = [[p.start for p in proposals if p.request_id == each] for each in {p.request_id for p in proposals}]
    assert any(positions != sorted(positions) for positions in starts), "nothing was preempted"
    assert all(step["replays"] == 1 for step in run.report["steps"] if step["steady"])
    assert_drafts_as(run, DRAFTS[name])
    assert_same_drafts(run, stock)


@pytest.mark.parametrize("name", ["dflash", "dspark, speculators"])
def test_tensor_parallel_ranks_draft_as_one_rank_does(folders, saved, shared, name):
    method = f"graph_{method_of(name)}"
    run = run_steered(folders["target"], saved[name], method, {"buckets": [6]}, tensor_parallel_size=2)
    assert all(rank["buckets"] == [6] for rank in run.ranks) and run.drafts(0) == run.drafts(1)
    assert_same_drafts(run, shared(name, ""))


@pytest.mark.parametrize(
    ("method", "draft"),
    [
        ("dflash", random_block("dflash", own=REDUCED["own"], vocab_size=models.VOCAB + 2)),
        ("dspark", DRAFTS["dspark, speculators"]),
    ],
    ids=["a padded vocabulary", "a reduced one"],
)
def test_under_a_shortlist_each_draft_is_the_best_listed_token(folders, tmp_path, method, draft):
    (path := tmp_path / "list.txt").write_text("".join(f"{token}\n" for token in range(0, models.VOCAB, 3)))
    options = {"backend": "eager", "shortlist": str(path)}
    run = run_steered(folders["target"], models.save(draft, tmp_path / "draft"), f"graph_{method}", options)
    scores, unlisted = BlockReference.scores, torch.arange(draft.config["vocab_size"]) % 3 > 0
    with patch.object(BlockReference, "scores", lambda *args: scores(*args).masked_fill(unlisted, -torch.inf)):
        assert_drafts_as(run, draft)


@pytest.mark.parametrize("name", [pytest.param("dflash", marks=pytest.mark.soak), "dspark, speculators"])
def test_seeded_requests_get_stocks_drafts_and_text(folders, saved, name):
    """Three requests in a bucket of four, so a padded row has the chance to overwrite another's logits."""
    pair, method = (folders["target"], saved[name]), method_of(name)
    ours = sampled_run(*pair, f"graph_{method}", STRICT | {"buckets": [4]}, PROBABILISTIC)
    stock = sampled_run(*pair, method, None, PROBABILISTIC)
    assert ours[:2] == stock[:2]
    used = ours[2].flatten(1).any(1)  # stock's warm-up has written the other rows too
    assert used.sum() == 3
    torch.testing.assert_close(ours[2][used], stock[2][used], atol=1e-3, rtol=1e-3)


def served(capsys, target, draft):
    capsys.readouterr()
    main(["check", "--json", target, draft])
    verdict = json.loads(capsys.readouterr().out)["served"]
    return verdict["by"], verdict["reason"]


def test_check_foretells_the_graph(folders, saved, capsys):
    assert {served(capsys, folders["target"], draft) for draft in saved.values()} == {("graph", None)}


def test_check_foretells_the_hand_over_of_sinks(folders, tmp_path, capsys):
    draft = models.save(random_block("dflash", dflash_config={"attention_sink_bias": True}), tmp_path)
    assert served(capsys, folders["target"], draft) == ("stock", "this kind of attention")


def dflash2():
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
    config, tensors = random_block("dflash", architectures=["DFlash2DraftModel"], dflash_config=sizes)
    shapes = {f"candidate_selector.{name}_codebook": (models.VOCAB, 8) for name in ("predecessor", "successor")}
    shapes["candidate_selector.hidden_projection.weight"] = 8, models.HIDDEN
    for name in (f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")):
        shapes |= {
            f"{name}.base_kernel": (2, 2, models.HIDDEN),
            f"{name}.kernel_projection.weight": (16, models.HIDDEN),
        }
    generator = torch.Generator().manual_seed(0)
    return Checkpoint(config, tensors | {name: torch.randn(x, generator=generator) / 3 for name, x in shapes.items()})


@pytest.mark.parametrize(
    ("method", "draft", "speculative", "reason"),
    [
        ("dflash", dflash2(), {}, "drafts that need DFlash2Speculator"),
        ("dspark", DRAFTS["dspark"], {"dspark_draft_topk": 8}, "dspark_draft_topk"),
        (
            "dflash",
            random_block("dflash", dflash_config={"use_swa": True, "swa_window_size": 4}),
            {},
            "a sliding window below 2k + 2",
        ),
    ],
    ids=["DFlash2", "top k", "short window"],
)
def test_other_variants_draft_on_stock(folders, tmp_path, capsys, method, draft, speculative, reason):
    pair, runs, before = (folders["target"], models.save(draft, tmp_path)), [], metric("stock_rounds_total")
    for prefix in ("graph_", ""):
        with engine(*pair, prefix + method, speculative=speculative) as llm:
            runs.append(run_workload(llm, [[([3, 1, 4, 1, 5], 4)]]))
    assert runs[0].report["handed_over"] == reason
    assert (metric("stock_rounds_total") - before).total() == len(runs[0].report["proposals"])
    if not speculative:
        assert served(capsys, *pair) == ("stock", reason)
    assert runs[0].drafts() == runs[1].drafts() and len(runs[0].drafts()) >= 3


def test_the_options_are_those_of_the_class_that_stock_would_pick(folders, saved, tmp_path):
    from vllm import EngineArgs

    def configure(draft, **options):
        speculative = {"method": "graph_dflash", "model": draft, "num_speculative_tokens": K} | options
        return EngineArgs(
            folders["target"], skip_tokenizer_init=True, speculative_config=speculative
        ).create_engine_config()

    xpress = models.save(random_block("dflash", architectures=["Qwen3XPressModel"]), tmp_path)
    spec = configure(xpress, xpress_topc=4, speculator_options={"backend": "replay"}).speculative_config
    assert type(spec.speculator_config).__name__ == "XPressSpeculatorConfig"
    with pytest.raises(ValueError, match="xpress_topc is not supported with speculative method 'graph_dflash'"):
        configure(saved["dflash"], xpress_topc=4)


def test_the_benchmark_has_a_block_shape(tmp_path, monkeypatch):
    for name in ("VLLM_LOGGING_LEVEL", "VLLM_NO_USAGE_STATS", "OMP_NUM_THREADS"):  # which it would set for good
        monkeypatch.setenv(name, os.environ.get(name, "ERROR" if "LEVEL" in name else "1"))
    from graph_proposer.engine.patches import Patch

    replayed = []  # the class of each of vLLM's graph managers that replays

    def replay(run, manager, *args):
        replayed.append(type(manager).__name__)
        return run(manager, *args)

    def with_no_live_check(*args):
        with patch.object(Dispatcher, "rehearse", side_effect=AssertionError("a live check was timed")):
            return take_turns(*args)

    take_turns = Stopwatch.take_turns
    monkeypatch.setattr(Stopwatch, "take_turns", with_no_live_check)
    arguments = "--shape dflash-tiny --backend replay --rounds 2 --batch 2 --context 20"
    with Patch.RUN_FULL_GRAPH.wrapping(replay):
        main(["bench", *arguments.split(), "--json", str(tmp_path / "report.json")])
    assert sum("DFlash" in name for name in replayed) >= 3, "stock was timed without its graph"
    (case,) = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert list(case["contenders"]) == ["stock dflash", "graph_dflash"] and case["floor_ms"] > 0
