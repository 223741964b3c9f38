"""Our round is held to stock on real steps. Each fault here passes the start-up check, which reads no real step."""

from contextlib import contextmanager
from itertools import count

import pytest
import torch

from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.head import Head
from graph_proposer.round.operators.cpu import CpuOperators
from graph_proposer.serving.live_check import FIRST_CHECKS, MAX_DOUBTS, MAX_OTHER_STEPS
from tests.engine import faults, models
from tests.engine.block_drafts import DRAFTS
from tests.engine.families import FAMILIES
from tests.engine.harness import MAX_MODEL_LEN, K
from tests.engine.heads import HEADS
from tests.engine.live import greedy, live, metric, text, with_options
from tests.engine.sampling import PROBABILISTIC
from tests.support.inside import settings_with

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

HEAD = HEADS["variants"]
SOUND, FAILED = ("replay", "", "passed", [1, 4]), ("stock", "audit", "passed", [])
DIFFERS = "a step differs from stock's"


def batch(max_tokens=2 * MAX_DOUBTS, **settings):
    """A random head has no draft accepted, so each token takes a step."""
    return [(text(length, length), greedy(max_tokens, **settings)) for length in (17, 20, 35)]


def alone(max_tokens):
    return [(text(5), greedy(max_tokens))]


@contextmanager
def counting():
    """Afterwards the dictionary has how many rounds stock has drafted, and how many mismatches were counted."""
    rounds, audits, found = metric("stock_rounds_total"), metric("audits_total"), {}
    yield found
    found["stock"] = (metric("stock_rounds_total") - rounds).total()
    found["mismatches"] = (metric("audits_total") - audits)["mismatch",]


def audit_every(rounds, server, monkeypatch):
    settings = settings_with(server.speculator, backend="replay", strict=True, audit=rounds)
    monkeypatch.setattr(server.speculator.platform, "settings", settings)


def update(server):
    server.speculator.model.load_state_dict({}, strict=False)


def swap_keys_and_values(monkeypatch):
    monkeypatch.setattr(f"{faults.PLATFORM}.reader_for", lambda backend, keys, values: GatherReader(values, keys))


def interleave_keys_and_values(monkeypatch):
    def reader_for(backend, keys, values):
        both = keys.as_strided((*keys.shape[:3], 2 * keys.shape[3]), keys.stride())
        return GatherReader(both[..., ::2], both[..., 1::2])

    monkeypatch.setattr(f"{faults.PLATFORM}.reader_for", reader_for)


def without_first_block(table):
    return torch.cat([table[:, 1:2], table[:, 1:]], 1)


FAULTS = {
    "the next token": (faults.misreading(next_tokens=lambda tokens: tokens ^ 1), "keys or values"),
    "another row's next token": (faults.misreading(next_tokens=lambda tokens: tokens.roll(1)), "keys or values"),
    "no rejections": (faults.misreading(num_rejected=torch.zeros_like), "keys or values"),
    "the states' order": (faults.misreading(states=lambda states: states[::-1]), "keys or values"),
    "positions, which only a prompt reads": (faults.misreading(positions=lambda x: x + 1), "keys or values"),
    "another row's blocks": (faults.misreading(block_table=lambda table: table.roll(1, 0)), "keys or values"),
    "an earlier block": (faults.misreading(block_table=without_first_block), "drafts differ"),
    "values before keys": (swap_keys_and_values, "keys or values"),
    "interleaved keys and values": (interleave_keys_and_values, "keys or values"),
}


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(folders):
        settings = {"first_checks": True, "max_num_batched_tokens": 96}
        with live(folders["target"], folders["variants"], options={"strict": True}, **settings) as server:
            yield server

    @pytest.fixture
    def server(self, engine):
        engine.set_up_again()
        return engine

    def test_a_sound_round_is_checked_a_fixed_number_of_times(self, server, log):
        """Stock drafts the prompts' step too."""
        log.set_level("INFO", "vllm.graph_proposer")

        def stocks_rounds(requests):
            with counting() as counts:
                server.serve(requests).assert_matches_reference(HEAD)
            return counts["stock"]

        assert [stocks_rounds(alone(20)) for _ in range(2)] == [1 + FIRST_CHECKS, 0]
        assert [stocks_rounds(batch(8)) for _ in range(2)] == [1 + FIRST_CHECKS, 0]
        server.speculator.reset_state()  # as vLLM does after its warm-up, whose requests look real
        assert [stocks_rounds(batch(8)) for _ in range(2)] == [1 + FIRST_CHECKS, 0]
        update(server)
        assert [stocks_rounds(batch(8)) for _ in range(2)] == [1 + FIRST_CHECKS, 0]
        assert server.state() == SOUND and DIFFERS not in log.text

    @pytest.mark.parametrize(("plant", "message"), FAULTS.values(), ids=FAULTS)
    def test_a_fault_is_caught_before_it_drafts_or_writes(self, engine, monkeypatch, log, plant, message):
        plant(monkeypatch)
        engine.set_up_again()
        assert engine.state() == SOUND, "the start-up check has seen it"
        with counting() as counts:
            run = engine.serve(batch(3 * MAX_DOUBTS), batch(6))
        run.assert_matches_reference(HEAD)
        assert run.cached_tokens and engine.state() == FAILED and counts["mismatches"] == 1
        assert "keeps differing from stock's" in log.text and message in log.text

    def test_a_mix_up_of_rows_is_caught_after_a_lone_first_request(self, server, monkeypatch):
        FAULTS["another row's next token"][0](monkeypatch)
        server.serve(alone(20))
        assert server.state() == SOUND
        server.serve(batch()).assert_matches_reference(HEAD)
        assert server.state() == FAILED

    @pytest.mark.parametrize("occasion", ["an update", "an audit"])
    def test_a_later_fault_is_caught(self, server, monkeypatch, occasion):
        server.serve(batch(8))
        FAULTS["the next token"][0](monkeypatch)
        update(server) if occasion == "an update" else audit_every(5, server, monkeypatch)
        server.serve(batch())
        assert server.state() == FAILED
        server.serve().assert_matches_reference(HEAD)

    def test_differences_that_do_not_persist_raise_no_alarm(self, server, monkeypatch, log):
        log.set_level("INFO", "vllm.graph_proposer")
        steps = count()
        faults.misreading(next_tokens=lambda tokens: tokens ^ (next(steps) % 5 < 2))(monkeypatch)
        audit_every(1, server, monkeypatch)
        server.serve(batch(4 * MAX_DOUBTS))
        assert log.text.count(DIFFERS) > MAX_DOUBTS and server.state() == SOUND

    def test_a_fault_in_stocks_graphs_is_not_taken_for_ours(self, engine, monkeypatch, log):
        log.set_level("INFO", "vllm.graph_proposer")
        monkeypatch.setattr(engine.speculator.platform, "stock_has_graphs", True)
        with_options(engine, monkeypatch, buckets=[1, 4])  # so stock captures, for larger batches
        engine.set_up_again()
        assert engine.speculator.stock.graphs.buckets
        engine.llm.collective_rpc(faults.freeze_stocks_length, args=("decode_cudagraph_manager",))
        engine.serve(batch(8))
        engine.speculator.capture()  # which mends them
        assert engine.state() == SOUND and DIFFERS not in log.text

    def test_stock_captures_after_a_doubt_in_the_warm_up(self, server, monkeypatch):
        """The warm-up is too short for a verdict, and stock cannot capture by the time that one comes."""
        monkeypatch.setattr(server.speculator.platform, "stock_has_graphs", True)
        monkeypatch.setattr(server.speculator.proposer.setup.live_check, "has_doubted", False)
        with_options(server, monkeypatch)
        server.set_up_again()
        server.serve(batch(8))
        server.speculator.capture()
        assert not server.speculator.stock.graphs.buckets
        FAULTS["the next token"][0](monkeypatch)
        update(server)
        server.serve(batch(4))
        server.speculator.reset_state()
        server.speculator.capture()
        assert server.speculator.stock.graphs.buckets

    def test_checks_are_not_used_up_before_the_first_capture_for_a_cache(self, server):
        """On CUDA, vLLM warms up to size the cache, and calls no `reset_state` afterwards."""
        server.speculator.proposer.forget_cache()
        server.serve(batch(8))
        server.speculator.capture()
        with counting() as counts:
            server.serve(batch(8))
        assert counts["stock"] == 1 + FIRST_CHECKS

    def test_a_server_that_never_decodes_gets_our_round_back(self, server):
        with counting() as counts:
            server.speculator.proposer.setup.live_check.series.other_steps = MAX_OTHER_STEPS - 2
            server.serve(*[[(text(6, seed), greedy(1))] for seed in range(4)])
        assert counts["stock"] == 2

    @pytest.mark.parametrize("layer", ["self_attn.qkv_proj", "mlp.down_proj"])
    def test_an_audit_refreshes_a_stale_copy(self, engine, monkeypatch, layer):
        monkeypatch.setattr(faults.OPERATORS_FOR, lambda *args: CpuOperators())
        weight = engine.speculator.model.model.layers[0].get_submodule(layer).weight
        weight.data.neg_()
        try:
            engine.set_up_again()
            engine.serve(batch(8))
        finally:
            weight.data.neg_()
        with pytest.raises(AssertionError, match=r"after \d+ tokens"):
            engine.serve().assert_matches_reference(HEAD)
        with monkeypatch.context() as meanwhile:
            audit_every(3, engine, meanwhile)
            engine.serve(batch(8))
        with counting() as counts:
            engine.serve().assert_matches_reference(HEAD)
        assert counts["stock"] == 0 and engine.state() == SOUND


def take_the_twin(server, monkeypatch):
    """Every logit gets a twin, and our round takes the other one than stock, as other kernels may."""
    model = server.speculator.model
    weight, d2t = model.lm_head.weight.data, model.draft_id_to_target_id.data
    half = len(d2t) // 2
    weight[half : 2 * half] = weight[:half]
    monkeypatch.setattr(Head, "pick", lambda head, x: (twin := head._best(x) % half + half) + d2t[twin])


def in_int8(server, monkeypatch):
    monkeypatch.setattr(faults.OPERATORS_FOR, lambda *args: CpuOperators(int8=True))


# The draft, the engine's settings, and a change to make in it.
ON_PURPOSE = {
    "ties": ("variants", {"dtype": "bfloat16"}, take_the_twin),
    "int8": ("EAGLE-3, two layers", {}, in_int8),
    "window": ("EAGLE-3, two layers", {"options": {"window": 8}}, None),
    "shortlist": ("variants", {"options": {"shortlist": True}}, None),
    "probabilistic": ("variants", {"speculative": PROBABILISTIC}, None),
    "experts": ("MTP, GLM-4 MoE", {"dtype": "bfloat16"}, None),
    "stand-alone": ("draft model, Qwen3", {}, None),
    "a block": ("dspark", {}, None),
}


def saved(draft, folders, folder):
    if draft in FAMILIES:
        pair = FAMILIES[draft]()
        return *pair.save(folder), f"graph_{pair.method}"
    if draft in DRAFTS:
        return folders["target"], models.save(DRAFTS[draft], folder), f"graph_{draft.partition(',')[0]}"
    return folders["target"], folders[draft], "graph_eagle3"


@pytest.mark.parametrize(("draft", "settings", "change"), ON_PURPOSE.values(), ids=ON_PURPOSE)
def test_a_sound_round_agrees_with_stock_on_every_step(folders, tmp_path, monkeypatch, log, draft, settings, change):
    log.set_level("INFO", "vllm.graph_proposer")
    options = settings.get("options", {}) | {"audit": 1, "buckets": [4], "strict": True}
    if "shortlist" in options:
        options["shortlist"] = str(path := tmp_path / "shortlist.txt")
        path.write_text("".join(f"{token}\n" for token in range(0, models.VOCAB, 3)))
    with live(*saved(draft, folders, tmp_path), **settings | {"options": options}) as server:
        if change:
            change(server, monkeypatch)
            server.set_up_again()
        requests = [*batch(8, temperature=1.0, seed=0)[:2], (text(MAX_MODEL_LEN - 6), greedy(6)), *alone(9)]
        with counting() as counts:
            server.serve(requests)
        assert server.state() == ("replay", "", "passed", [4])
    assert counts["stock"] >= 3 and DIFFERS not in log.text


def test_tensor_parallel_ranks_check_together(folders):
    with live(folders["target"], folders["variants"], first_checks=True, tensor_parallel_size=2) as server:
        with counting() as counts:
            server.generate(alone(2 * FIRST_CHECKS))
        assert counts["stock"] == 1 + FIRST_CHECKS and server.state() == SOUND


def test_a_connector_hears_only_of_stocks_passes_in_a_checked_step(folders, tmp_path):
    from tests.engine.connector import RecordingConnector

    connector = {
        "kv_connector": "RecordingConnector",
        "kv_connector_module_path": RecordingConnector.__module__,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    settings = {"first_checks": True, "kv_transfer_config": connector, "enable_prefix_caching": False}
    with live(folders["target"], folders["variants"], **settings) as server, counting() as counts:
        RecordingConnector.calls.clear()
        server.generate(alone(2 * FIRST_CHECKS))
        (layer,) = server.speculator.draft_attn_layer_names
    hooks = [[hook for hook, name in calls if name == layer] for calls in RecordingConnector.calls if calls]
    by_stock, by_us = hooks[: 1 + FIRST_CHECKS], hooks[1 + FIRST_CHECKS :]
    assert by_stock == [["wait", "save"] * K] * counts["stock"], "stock calls them in each of its eager passes"
    assert by_us == [["wait", "save"]] * len(by_us) != []
