"""What `tune` chooses and says, from set figures and with no engine."""

import json
import shlex
from dataclasses import replace

import pytest

from graph_proposer.cli.tune import search
from graph_proposer.cli.tune.output import as_json, as_text
from graph_proposer.cli.tune.search import Space
from graph_proposer.cli.tune.timing import Timing
from graph_proposer.cli.tune.traffic import Load, replay, replayed
from graph_proposer.engine.commands.cost import Cost
from graph_proposer.engine.commands.variant import Runs, Variant
from tests.product.contenders import contender, result_of, traffic

K, SCHEDULE, OPTIONS = "num_speculative_tokens", "num_speculative_tokens_per_batch_size", "speculator_options"
THREE_ARE_GOOD = [1, 1.9, 2.7, 3.4, 3.4, 3.4, 3.4]
CHEAP = list(range(10, 17))


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ({}, {K: 3}),
        ({"modules": 6}, {K: 3}),
        ({"modules": 2}, {K: 4, SCHEDULE: [[1, 4, 3]]}),
        ({"block": 6}, {K: 6, SCHEDULE: [[1, 4, 3]]}),
    ],
)
def test_its_k_suits_the_draft_and_only_another_k_needs_a_schedule(draft, expected):
    config = contender(THREE_ARE_GOOD, {1: CHEAP, 4: CHEAP}, **draft).speculative_config
    assert config == {"method": "graph_eagle3", **expected}


def test_a_schedule_ends_each_row_at_a_size_that_was_timed():
    ours = contender([1, 2, 3], {2: [10, 10, 10], 4: [10, 10, 10], 16: [10, 15, 30], 64: [10, 30, 50]})
    assert ours.speculative_config[SCHEDULE] == [[1, 4, 2], [5, 16, 1], [17, 64, 0]]
    assert "No batch above 64 was timed" in as_text(result_of(ours, largest_batch=256))
    assert "was timed" not in as_text(result_of(ours, largest_batch=64))
    adaptive = replace(ours, speculative={"enable_adaptive_verification": True})
    assert adaptive.speculative_config == {"enable_adaptive_verification": True, K: 2}


@pytest.mark.parametrize(("steps", "kept"), [(2, {"head_steps": 2}), (3, {}), (5, {})])
def test_head_steps_are_named_only_below_k(steps, kept):
    ours = contender(THREE_ARE_GOOD, {1: CHEAP}, speculative={OPTIONS: {"lookup": 2, "head_steps": steps}})
    assert ours.speculative_config[OPTIONS] == {"lookup": 2, **kept}


@pytest.mark.parametrize(("max_loss", "k"), [(0.03, 2), (1, 3)])
def test_the_mix_is_not_bought_with_one_kind(max_loss, k):
    """Chat gains nothing after its first draft, and so loses 2% at k = 2 and 17% at k = 3."""
    kinds = {"chat": [1, 1.5, 1.5, 1.5], "edits": [1, 2, 3, 4]}
    ours = contender([1, 1.7, 2, 2.6], {1: [10, 10, 10.2, 12]}, kinds=kinds, due={(1, "chat"): 1.5}, max_loss=max_loss)
    assert ours.speculative_config[K] == k


def test_a_gain_that_only_one_kind_has_is_named():
    kinds = {"chat": [1, 1], "edits": [1, 2]}
    report = json.loads(as_json(result_of(contender([1, 1.5], {1: [10, 12]}, kinds=kinds))))
    assert not report["pays"] and "1.25x the speed, but only by slowing" in report["verdict"]


def race(ours, suffix, **noise):
    both = {"graph_eagle3": ours, "suffix": suffix}
    return result_of(*(contender([1, length], {1: [10, 10]}, method=name, **noise) for name, length in both.items()))


def test_a_rival_that_wins_gets_the_line_and_its_leak_is_named():
    text = as_text(race(1.5, 2))
    assert json.loads(shlex.split(text.splitlines()[-1])[1]) == {"method": "suffix", K: 1}
    assert "`suffix` wins" in text and "ignores cache_salt" in text
    assert "cache_salt" not in as_text(race(2, 1.5))
    sealed = contender([1, 2], {1: [10, 10]}, method="suffix", speculative={"suffix_decoding_corpus_tokens": 0})
    assert "cache_salt" not in as_text(result_of(sealed))


def test_a_rival_that_is_faster_at_the_cost_of_a_kind_is_named():
    def with_kinds(method, mix, chat, edits):
        kinds = {"chat\x1b": [1, chat], "edits": [1, edits]}
        return contender([1, mix], {1: [10, 10]}, method=method, kinds=kinds, due={(1, "chat\x1b"): 1.5})

    result = result_of(with_kinds("graph_eagle3", 2, 1.5, 3), with_kinds("suffix", 2.2, 1.2, 6))
    report = json.loads(as_json(result))
    assert report["winner"] == "graph_eagle3" and "is 10% faster on the mix" in report["verdict"]
    assert "On 'edits', vLLM's own `suffix` is 100% faster" in report["verdict"]
    text = as_text(result)
    assert ["edits", "50%", "3.00x", "6.00x"] in map(str.split, text.splitlines()) and "\x1b" not in text


@pytest.mark.parametrize(("noise", "is_too_noisy"), [(0.002, False), (0.05, True)])
def test_noise(noise, is_too_noisy):
    report = json.loads(as_json(race(2.1, 2, noise=noise)))
    assert report["batches"][0]["by_k"][1]["spread"] == pytest.approx(1.5 * noise)
    assert report["too_noisy"] == ("too noisy to judge" in report["verdict"]) == is_too_noisy
    assert ("within the noise" in report["verdict"]) == is_too_noisy


def test_a_replay_begins_each_round_where_the_last_one_ended():
    runs = [5, 4, 3, 2, 1, 0, 1, 0]
    assert [list(replay(runs, k)) for k in (0, 2, 7)] == [[0] * 8, [2, 2, 1], [5, 1]]
    answers = [Runs(runs, verified=[7, 7, 7, 7, 7, 7, 1, 7]), Runs([0] * 8, verified=[7] * 8)]
    mix, rare, common = replayed([Load("rare", 1, 10), Load("common", 3, 30)], answers, 7)
    assert (rare.verified[2], rare.verified[7], common.verified[7], mix.verified[7]) == (5 / 3, 4, 7, 44 / 6.5)
    assert (rare.lengths[7], common.lengths[7], mix.lengths[7]) == (4, 1, 8 / 6.5)
    assert (rare.share, mix.prompt_tokens) == (0.25, 25)


def test_a_round_costs_the_target_only_the_drafts_that_it_verifies():
    whole = contender([1, 1.2, 1.4, 1.5], {1: [10, 12, 16, 22]})
    short = replace(whole, traffic=[replace(whole.mix, verified=[0, 1, 1.25, 1.5])])
    (batch,) = whole.batches
    assert (whole.best_k(batch), short.best_k(batch)) == (0, 2)
    assert [row["target_ms"] for row in json.loads(as_json(result_of(short)))["batches"][0]["by_k"]] == [10, 12, 13, 14]


def space(options, k=None, trained_k=None, modules=1):
    return Space.of(options, k, usual_k=15, trained_k=trained_k, modules=modules)


ANY_STEPS, ANY_MATCH = [1, 2, 3, 4, 5, 6], [8, 6, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("given", "k", "steps", "matches"),
    [
        (space({}), 15, ANY_STEPS, ANY_MATCH),
        (space({"history": "scoped", "lookup": True}, k=2), 2, [1, 2], ANY_MATCH),
        (space({"head-steps": "9", "lookup": 5}), 15, [9], [5]),
        (space({"lookup": "false"}), 6, [6], []),
        (space({}, trained_k=7), 15, [7], ANY_MATCH),
        (space({}, modules=4), 4, [4], ANY_MATCH),
    ],
)
def test_what_is_searched(given, k, steps, matches):
    assert (given.k, list(given.head_steps), list(given.matches)) == (k, steps, matches)


@pytest.mark.parametrize(
    ("options", "lookup_gain", "expected"),
    [
        ({}, 1.3, {K: 4, OPTIONS: {"lookup": 3, "head_steps": 1}}),
        ({}, 1.0, {K: 1}),
        ({"history": "shared"}, 1.0, {K: 1, OPTIONS: {"history": "shared", "lookup": 8}}),
    ],
)
def test_the_search_weighs_the_heads_steps_and_takes_lookup_only_for_a_gain(options, lookup_gain, expected):
    """Only the head's first draft is any good, and only matches of 3 add to it. Each step of the head takes 1 ms."""
    searched = replace(space(options, k=4), head_steps=[1, 2, 3])
    widest = contender([], {1: [10]})
    rounds = {k: Timing(Cost(10, min(k, 3))) for k in range(5)}
    widest = replace(widest, batches=[replace(widest.batches[0], rounds=rounds)])
    lengths = dict.fromkeys(searched.variants, traffic([1, 1.5, 1.5, 1.5, 1.5]))
    lengths |= {Variant(steps, 3): traffic([1, 1.5, 1.5, 1.5, 1.5 * lookup_gain]) for steps in searched.head_steps}
    estimates = search.estimates(searched, widest, lengths)
    assert search.finalist(estimates[search.best_variant(searched, estimates)]) == {
        "method": "graph_eagle3",
        **expected,
    }
