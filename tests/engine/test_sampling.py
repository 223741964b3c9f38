"""Sampled requests. With probabilistic drafts a fault is no longer silent: it changes the text's distribution."""

import copy

import pytest
import torch

from graph_proposer.round.dispatcher import Dispatcher
from tests.engine.families import FAMILIES
from tests.engine.harness import engine
from tests.engine.live import live, metric
from tests.engine.sampling import (
    CHI_SQUARE_LIMIT,
    MIXED,
    PROBABILISTIC,
    TEMPERATURE,
    chi_square,
    generate,
    sampled_run,
)

# The interpreter computes both sides of a select, and numpy warns of the one that is not taken.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]


@pytest.mark.parametrize(
    ("family", "speculative", "backend"),
    [
        ("EAGLE", {}, "replay"),
        ("EAGLE-3, Qwen3", PROBABILISTIC, "replay"),
        pytest.param("draft model, Qwen3", PROBABILISTIC, "replay", marks=pytest.mark.soak),
        pytest.param("EAGLE", PROBABILISTIC | {"num_speculative_tokens": 2}, "inductor", marks=pytest.mark.soak),
    ],
    ids=["greedy drafts", "a head", "a draft model", "compiled"],
)
def test_seeded_requests_get_stocks_drafts_and_text(tmp_path, family, speculative, backend):
    """Three requests in a bucket of four, so a padded row has the chance to overwrite another's logits."""
    pair = FAMILIES[family]()
    folders, options = pair.save(tmp_path), {"strict": True, "backend": backend, "buckets": [4]}
    ours = sampled_run(*folders, f"graph_{pair.method}", options, speculative)
    stock = sampled_run(*folders, pair.method, None, speculative)
    assert ours[:2] == stock[:2]
    torch.testing.assert_close(ours[2], stock[2], atol=1e-3, rtol=1e-3)


def draft_the_best_token_but_claim_to_sample(worker):
    speculator = worker.model_runner.speculator
    sample = speculator.sample_draft

    def biased(states, *args):
        sample(states, *args)
        return speculator.model.compute_logits(states).argmax(-1)

    speculator.sample_draft = biased


@pytest.mark.soak
def test_sampled_text_follows_the_targets_distribution(tmp_path):
    """In CI it is enough that seeded requests get stock's drafts, logits and text."""
    from transformers import AutoModelForCausalLM

    folders = FAMILIES["EAGLE"]().save(tmp_path)
    target = AutoModelForCausalLM.from_pretrained(folders[0])
    requests = [{"seed": seed, "temperature": TEMPERATURE, "max_tokens": 21} for seed in range(18)]
    with engine(
        *folders, "graph_eagle", {"strict": True, "buckets": [6]}, PROBABILISTIC, disable_log_stats=False
    ) as llm:
        assert chi_square(target, generate(llm, *requests)) < CHI_SQUARE_LIMIT
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        assert 60 < counts["vllm:spec_decode_num_accepted_tokens"] < 0.6 * counts["vllm:spec_decode_num_draft_tokens"]
        llm.collective_rpc(draft_the_best_token_but_claim_to_sample)
        assert chi_square(target, generate(llm, *requests[:6])) > CHI_SQUARE_LIMIT


def in_the_graphs_sampler(change):
    """`change` alters the arguments of vLLM's sampler, wherever a graph calls it. Eager calls stay right."""

    def plant(speculator, monkeypatch):
        sample, replay = speculator.sample_draft, Dispatcher.replay
        names = "states", "positions", "slots", "temperature", "seeds", "step", "stored"

        def faulty_replay(*args):
            with monkeypatch.context() as meanwhile:
                meanwhile.setattr(
                    speculator, "sample_draft", lambda *x: change(sample, dict(zip(names, x, strict=True)))
                )
                return replay(*args)

        monkeypatch.setattr(Dispatcher, "replay", faulty_replay)

    return plant


def given(**changes):
    return in_the_graphs_sampler(
        lambda sample, args: sample(*(args | {name: change(args[name]) for name, change in changes.items()}).values())
    )


def also_in_the_last_row(sample, args):
    args["stored"].values[-1] += 1
    return sample(*args.values())


BIASES = {
    "logits are not stored": (given(stored=copy.deepcopy), "stored logits"),
    "a frozen step": (given(step=torch.zeros_like), "stored logits"),
    "a frozen temperature": (given(temperature=torch.zeros_like), "sampled drafts"),
    "frozen seeds": (given(seeds=torch.zeros_like), "sampled drafts"),
    "a position off by one": (given(positions=lambda x: x + 1), "sampled drafts"),
    "another request's row": (in_the_graphs_sampler(also_in_the_last_row), "another request's stored logits"),
}


class TestTheCheckOfASampler:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(folders):
        with live(
            folders["target"], folders["none"], options={"buckets": [4], "audit": 1}, speculative=PROBABILISTIC
        ) as x:
            yield x

    def test_a_sound_one_passes_and_leaves_the_stored_logits_alone(self, server):
        audits = metric("audits_total")
        generate(server.llm, *MIXED)
        stored = server.speculator.draft_logits.values.clone()
        server.set_up_again()
        assert server.state() == ("replay", "", "passed", [4]) and set(metric("audits_total") - audits) == {("passed",)}
        assert stored.any() and torch.equal(server.speculator.draft_logits.values, stored)

    @pytest.mark.parametrize(("plant", "message"), BIASES.values(), ids=BIASES)
    def test_at_start_up(self, server, monkeypatch, log, plant, message):
        plant(server.speculator, monkeypatch)
        server.set_up_again()
        assert server.state() == ("eager", "graph", "stepped_down", []) and f"eager: {message} off by" in log.text

    def test_in_an_audit(self, server, monkeypatch, log):
        server.set_up_again()
        BIASES["logits are not stored"][0](server.speculator, monkeypatch)
        generate(server.llm, MIXED[0])
        assert server.state() == ("eager", "audit", "passed", []) and "stored logits off by" in log.text
