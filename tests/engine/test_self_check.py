"""Faults planted in a real engine: each is caught, and the engine then drafts correctly one step down."""

import re
import weakref
from functools import partial
from pkgutil import resolve_name

import pytest
import torch

from graph_proposer.round.head import Head
from tests.engine import faults, models
from tests.engine.harness import run_engine
from tests.engine.heads import HEADS
from tests.engine.live import greedy, live, metric, text, with_options
from tests.support.heads import random_head
from tests.support.inside import attentions_of, dispatcher_of, head_of, set_up_again

pytestmark = pytest.mark.slow

HEAD = HEADS["variants"]
IN_A_GRAPH = {
    "frozen length": (faults.frozen_length, "graph", "differs from eager"),
    "frozen block table": (faults.frozen_table, "graph", "differs from eager: the first attention"),
    "stale mask": (faults.stale_mask, "graph", "differs from eager: the first attention"),
    "d2t skipped": (faults.unmapped_drafts, "graph", "differs from eager: drafts"),
    "exception": (faults.exception, "graph", "capture failed: RuntimeError: operator not supported)"),
    "out of memory": (faults.out_of_memory, "out_of_memory", "capture failed: OutOfMemoryError"),
}
IN_THE_ROUND = {
    "wrong d2t": faults.wrong_d2t,
    "norm_before_residual": faults.ignored("norm_before_residual"),
    "norm_output": faults.ignored("norm_output"),
    "norm_before_fc": faults.ignored("norm_before_fc", None),
    "fc_norm": faults.ignored("fc_norm", ()),
}


def replayed(server):
    """Serves, holds the drafts to the reference, and returns the buckets that replayed."""
    before = metric("replays_total")
    server.serve().assert_matches_reference(HEAD)
    return sorted(int(bucket) for (bucket,) in metric("replays_total") - before)


class TestFloat32:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(folders):
        with live(folders["target"], folders["variants"]) as server:
            yield server

    def test_a_sound_engine_passes_and_prints_its_table(self, server, log):
        server.set_up_again()
        assert server.state() == ("replay", "", "passed", [1, 4]) and replayed(server) == [1, 4]
        assert re.search(r"bucket +backend +capture +memory +vs eager +check", log.text)
        assert re.findall(r"(\d)  replay +[\d.]+ s +\d+ MiB +[\d.]+x  passed", log.text) == ["1", "4"]
        assert "steps down" not in log.text

    @pytest.mark.parametrize(("plant", "reason", "message"), IN_A_GRAPH.values(), ids=IN_A_GRAPH)
    def test_faulty_graphs_give_way_to_eager(self, server, log, monkeypatch, plant, reason, message):
        plant(monkeypatch)
        server.set_up_again()
        assert f"bucket 1 on replay was dropped ({message}" in log.text
        assert server.state() == ("eager", reason, "stepped_down", []) and replayed(server) == []

    @pytest.mark.parametrize(("faulty", "sound"), [(1, 4), (4, 1)])
    def test_only_the_faulty_bucket_is_dropped(self, server, monkeypatch, faulty, sound):
        faults.stale_mask(monkeypatch, faulty)
        server.set_up_again()
        assert server.state() == ("replay", "graph", "stepped_down", [sound]) and replayed(server) == [sound]

    def test_with_no_graph_of_ours_stocks_graphs_draft(self, server, monkeypatch):
        """As on a device. The host only imitates stock's graphs, so there our eager round is the faster."""
        monkeypatch.setattr(server.speculator.platform, "stock_has_graphs", True)
        faults.frozen_length(monkeypatch)
        server.set_up_again()
        assert server.state() == ("stock", "graph", "failed", []) and replayed(server) == []

    def test_once_audits_have_retired_every_graph_stocks_graphs_draft(self, server, log, monkeypatch):
        monkeypatch.setattr(server.speculator.platform, "stock_has_graphs", True)
        with_options(server, monkeypatch, audit=1, strict=True, buckets=[4])
        server.set_up_again()
        graphs, rounds = dispatcher_of(server.speculator)._graphs, metric("stock_rounds_total")
        graphs[4] = lambda lengths, sound=graphs[4]: [-x if x.is_floating_point() else x for x in sound(lengths)]
        assert replayed(server) == [4] and server.state() == ("stock", "audit", "passed", [])
        assert (metric("stock_rounds_total") - rounds)["full",] and "with no graphs" not in log.text

    def test_on_an_accelerator_the_buckets_go_as_far_as_stocks_graphs(self, server, monkeypatch):
        monkeypatch.setattr(server.speculator.platform, "stock_has_graphs", True)
        server.set_up_again()
        (stocks,) = server.speculator.decode_cudagraph_manager._capture_descs.values()
        assert max(shape.num_reqs for shape in stocks) == 6
        assert server.state() == ("replay", "", "passed", [1, 4, 5, 6])

    @pytest.mark.parametrize(
        ("plant", "options", "expected"),
        [
            (lambda monkeypatch: None, {"buckets": [1]}, ("replay", "", "passed", [1])),
            (
                partial(faults.out_of_memory, bucket=4),
                {"buckets": [1, 4]},
                ("replay", "out_of_memory", "stepped_down", [1]),
            ),
            (faults.out_of_memory, {}, ("stock", "out_of_memory", "failed", [])),
        ],
        ids=["few buckets", "the largest is dropped", "all are dropped"],
    )
    def test_our_eager_round_never_runs_where_stock_has_a_graph(self, server, monkeypatch, plant, options, expected):
        monkeypatch.setattr(server.speculator.platform, "stock_has_graphs", True)
        for manager in (server.speculator.prefill_cudagraph_manager, server.speculator.decode_cudagraph_manager):
            manager.release_graphs()
        with_options(server, monkeypatch, **options)
        plant(monkeypatch)
        server.set_up_again()
        fallbacks, rounds = metric("fallbacks_total"), metric("stock_rounds_total")
        assert replayed(server) == expected[3] and server.state() == expected
        assert not {("oversize_batch",), ("no_graphs",)} & set(metric("fallbacks_total") - fallbacks)
        assert (metric("stock_rounds_total") - rounds)["full",] >= 4

    def test_a_batch_that_we_would_pad_far_goes_to_stocks_graph(self, server, monkeypatch):
        monkeypatch.setattr(server.speculator.platform, "stock_has_graphs", True)
        monkeypatch.setattr("graph_proposer.serving.route.MEMORY_BOUND_ROWS", 8)
        with_options(server, monkeypatch, buckets=[1, 6])
        server.set_up_again()
        rounds = metric("stock_rounds_total")
        assert replayed(server) == [1] and (metric("stock_rounds_total") - rounds)["full",] >= 4

    def test_a_clean_capture_forgets_an_earlier_shortage_of_memory(self, server, monkeypatch):
        with monkeypatch.context() as meanwhile:
            faults.out_of_memory(meanwhile, 4)
            server.set_up_again()
        assert server.state() == ("replay", "out_of_memory", "stepped_down", [1])
        server.speculator.capture()  # as when vllm-ascend wakes from a deep sleep
        assert server.state() == ("replay", "", "passed", [1, 4])

    @pytest.mark.parametrize(
        ("backend", "is_shuffled", "drafter"),
        [
            ("rocm_aiter_fa.AiterFlashAttentionBackend", True, "stock"),
            ("rocm_aiter_fa.AiterFlashAttentionBackend", False, "replay"),
            ("cpu_attn.CPUAttentionBackend", False, "stock"),
            ("triton_attn.TritonAttentionBackend", False, "replay"),
        ],
    )
    def test_a_cache_of_the_plain_shape_is_read_only_if_its_backend_keeps_it_plain(
        self, server, monkeypatch, backend, is_shuffled, drafter
    ):
        server.set_up_again()
        (attention,) = attentions_of(server.speculator)
        monkeypatch.setattr(attention, "attn_backend", resolve_name(f"vllm.v1.attention.backends.{backend}"))
        monkeypatch.setattr("vllm._aiter_ops.rocm_aiter_ops.is_shuffle_kv_cache_enabled", lambda: is_shuffled)
        server.set_up_again()
        assert server.state()[:2] == (drafter, "this KV cache layout" if drafter == "stock" else "")

    def test_a_size_that_the_platform_cannot_capture_is_no_step_down(self, server, monkeypatch):
        monkeypatch.setattr(server.speculator.platform, "why_no_graph_holds", {4: "all-to-all"}.get)
        with_options(server, monkeypatch, strict=True)
        server.set_up_again()
        assert server.state() == ("replay", "", "passed", [1])

    def test_an_audited_dispatcher_goes_with_its_cache_and_needs_no_collector(self, server, monkeypatch):
        with_options(server, monkeypatch, audit=1)
        server.set_up_again()
        dispatcher = weakref.ref(dispatcher_of(server.speculator))
        server.speculator.proposer.lifecycle.forget_cache()
        assert dispatcher() is None

    def test_a_capture_while_the_targets_weights_are_discarded(self, server):
        """As when vllm-ascend wakes from a deep sleep."""
        server.set_up_again()
        server.speculator.proposer.lifecycle.release_graphs()
        embedding = server.speculator.model.model.embed_tokens.weight.data
        saved = embedding.clone()
        embedding.fill_(torch.nan)
        server.speculator.capture()
        embedding.copy_(saved)
        assert server.state() == ("replay", "", "passed", [1, 4]) and replayed(server) == [1, 4]

    def test_a_faulty_backend_gives_way_to_the_next(self, server, monkeypatch):
        faults.frozen_length(monkeypatch)
        monkeypatch.setattr(server.speculator.platform, "backends", lambda: ["replay", "no such backend", "eager"])
        server.set_up_again()
        assert server.state() == ("eager", "graph", "stepped_down", [1, 4]) and replayed(server) == [1, 4]

    @pytest.mark.parametrize("plant", IN_THE_ROUND.values(), ids=IN_THE_ROUND)
    def test_a_faulty_round_gives_way_to_stock(self, server, log, monkeypatch, plant):
        plant(monkeypatch)
        faults.sound_reader(monkeypatch)
        server.set_up_again()
        assert re.findall("steps down to (.*), because", log.text) == ["stock"]
        assert server.state() == ("stock", "self_check", "failed", []) and replayed(server) == []
        assert server.speculator.prefill_cudagraph_manager.graphs

    @pytest.mark.parametrize(
        ("plant", "reason", "step"),
        [
            (faults.reader_that_stops_at(16), "reader", "gathering"),
            (faults.reader_that_stops_at(32), "reader", "gathering"),  # past what vLLM's module is run on
            (faults.reader_of_host_lengths, "graph", "the next backend or reader"),
            (faults.faulty_kernels, "kernels", "plain torch"),
        ],
        ids=["one block", "two blocks", "host lengths", "kernels"],
    )
    def test_a_faulty_part_gives_way_to_the_portable_one(self, server, log, monkeypatch, plant, reason, step):
        if reason == "kernels":
            faults.sound_reader(monkeypatch)
        plant(monkeypatch)
        server.set_up_again()
        assert re.findall("steps down to (.*), because", log.text) == [step]
        assert server.state() == ("replay", reason, "stepped_down", [1, 4]) and replayed(server) == [1, 4]

    @pytest.mark.parametrize(
        ("plant", "message"),
        [
            (faults.stale_mask, "bucket 1 on replay was dropped .differs from eager"),
            (faults.out_of_memory, "bucket 1 on replay was dropped .capture failed: OutOfMemoryError"),
            (faults.reader_that_stops_at(16), "ReaderOfItsOwn failed its check"),
            (faults.faulty_kernels, "the device's kernels failed their check"),
            (faults.wrong_d2t, "the round differs from vLLM's draft module .drafts"),
        ],
        ids=["graph", "memory", "reader", "kernels", "round"],
    )
    def test_strict_makes_each_step_down_an_error(self, server, monkeypatch, plant, message):
        plant(monkeypatch)
        with_options(server, monkeypatch, strict=True)
        with pytest.raises(ValueError, match=f"strict is set and {message}"):
            server.set_up_again()

    @pytest.mark.parametrize("plant", [faults.sound_reader, faults.exception, faults.wrong_d2t])
    def test_the_cache_is_left_as_it_was_and_cannot_sway_the_check(self, server, monkeypatch, plant):
        caches = server.llm.collective_rpc(lambda worker: worker.model_runner.kv_caches)[0]
        with torch.inference_mode():
            for cache in caches:
                cache.normal_()[:, :, ::3] = torch.nan
            before = [cache.clone() for cache in caches]
            plant(monkeypatch)
            server.set_up_again()
            after = [cache.clone() for cache in caches]
            for cache in caches:
                cache.zero_()
        assert all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in zip(before, after, strict=True))
        assert (server.state()[2] == "passed") == (plant is faults.sound_reader)

    def test_with_only_the_null_block_the_first_real_rounds_are_compared(self, server, log, monkeypatch):
        monkeypatch.setattr(server.speculator.platform, "maps_cache_before_capture", False)
        server.set_up_again()
        audits = metric("audits_total")
        assert replayed(server) == [1, 4] and metric("audits_total") - audits == {("passed",): 4}

        faults.frozen_table(monkeypatch, 4)  # which no probe over one block can see
        server.set_up_again()
        assert server.state() == ("replay", "", "passed", [1, 4])
        replayed(server)
        assert server.state() == ("replay", "audit", "passed", [1]) and "retired the graph of bucket 4" in log.text

    def test_an_audit_counts_a_mismatch_and_retires_the_graph(self, server, monkeypatch):
        with_options(server, monkeypatch, audit=3)
        server.set_up_again()
        audits, replays = metric("audits_total"), metric("replays_total")
        replayed(server)
        due = sum(count // 3 for count in (metric("replays_total") - replays).values())
        assert due > 1 and metric("audits_total") - audits == {("passed",): due}

        with_options(server, monkeypatch, audit=1)
        server.set_up_again()
        # Memory that moves with no notice: the graphs go on reading the old, which is then reused.
        weight = head_of(server.speculator).weights.hidden_norm
        with torch.inference_mode():
            old, weight.data = weight.detach(), weight.clone()
            old.neg_()
            audits = metric("audits_total")
            try:
                replayed(server)
            finally:
                old.neg_()
        assert metric("audits_total") - audits == {("mismatch",): 2}
        assert server.state() == ("eager", "audit", "passed", [])


class TestBfloat16:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(folders, tmp_path_factory):
        head = models.save(random_head(norm_before_residual=True, norm_output=True), tmp_path_factory.mktemp("head"))
        with live(folders["target"], head, options={"audit": 2}, dtype="bfloat16") as server:
            yield server

    def test_ties_raise_no_false_alarm(self, server, monkeypatch):
        """Every logit has a twin, and the graph takes the other one than eager, as other kernels may."""
        weight = server.speculator.model.lm_head.weight.data
        d2t = server.speculator.model.draft_id_to_target_id.data
        saved, half = weight.clone(), len(d2t) // 2

        def take_the_twin(buffers, meanwhile):
            meanwhile.setattr(Head, "pick", lambda head, x: (twin := (head._best(x) + half) % (2 * half)) + d2t[twin])

        faults.in_capture(take_the_twin, monkeypatch)
        audits = metric("audits_total")
        try:
            weight[half : 2 * half] = weight[:half]
            server.set_up_again()
            drafts = server.serve().drafts().values()
        finally:
            weight.copy_(saved)
        twins = [min(each) >= half + d2t[half] for each in drafts]
        assert any(twins) and not all(twins), "an audited round returns eager's drafts, and the others the graph's"
        assert server.state() == ("replay", "", "passed", [1, 4]) and set(metric("audits_total") - audits) == {
            ("passed",)
        }

    @pytest.mark.parametrize("fault", [*list(IN_A_GRAPH)[:4], *list(IN_THE_ROUND)[:3]])
    def test_faults_are_still_caught(self, server, monkeypatch, fault):
        (IN_THE_ROUND.get(fault) or IN_A_GRAPH[fault][0])(monkeypatch)
        server.set_up_again()
        assert server.state()[0] == ("stock" if fault in IN_THE_ROUND else "eager")


def _raising_in_eager(monkeypatch):
    monkeypatch.setattr(faults.PlainTail, "extended", lambda *args: 1 / 0)


def plant_on_rank_1(worker, name):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if worker.rank == 1:
            ON_ONE_RANK[name][0](monkeypatch)
        set_up_again(worker)


ON_ONE_RANK = {
    "stale mask": (lambda monkeypatch: faults.stale_mask(monkeypatch, 1), ("replay", "graph", "stepped_down", [4])),
    "exception": (lambda monkeypatch: faults.exception(monkeypatch, 4), ("replay", "graph", "stepped_down", [1])),
    "out of memory": (faults.out_of_memory, ("eager", "out_of_memory", "stepped_down", [])),
    "wrong d2t": (faults.wrong_d2t, ("stock", "self_check", "failed", [])),
    "exception in eager": (_raising_in_eager, ("stock", "self_check", "failed", [])),
}


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(folders):
        with live(folders["target"], folders["variants"], tensor_parallel_size=2) as server:
            yield server

    @pytest.mark.parametrize("name", ON_ONE_RANK)
    def test_a_fault_on_one_rank_takes_both_down_alike(self, server, name):
        server.llm.collective_rpc(plant_on_rank_1, timeout=60, args=(name,))
        run, expected = server.serve(), ON_ONE_RANK[name][1]
        assert server.state() == expected and [rank["buckets"] or [] for rank in run.ranks] == [expected[3]] * 2
        assert run.drafts(0) == run.drafts(1)
        run.assert_matches_reference(HEAD)


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (faults.sound_reader, ("eager", "enforce_eager", "passed", [])),
        (faults.wrong_d2t, ("stock", "self_check", "failed", [])),
    ],
    ids=["sound", "wrong d2t"],
)
def test_the_check_runs_without_graphs(folders, monkeypatch, plant, expected):
    plant(monkeypatch)
    with live(folders["target"], folders["variants"], enforce_eager=True, compilation_config=None) as server:
        assert server.state() == expected and replayed(server) == []


def test_strict_stops_a_start_up(folders, monkeypatch):
    faults.frozen_length(monkeypatch)
    with pytest.raises(ValueError, match="strict is set and bucket 1 on replay was dropped"):
        run_engine(folders["target"], folders["variants"], options={"strict": True})


def test_a_k_whose_check_would_outrun_the_rotary_table(tmp_path, monkeypatch):
    shortest = {"max_position_embeddings": 24}
    target, head = (each._replace(config=each.config | shortest) for each in (models.target(), HEAD))
    paths = models.save(target, tmp_path / "target"), models.save(head, tmp_path / "head")
    monkeypatch.setattr("tests.engine.harness.MAX_MODEL_LEN", 24)
    settings = {"options": {"strict": True, "buckets": [2]}, "max_num_seqs": 2}
    with live(*paths, speculative={"num_speculative_tokens": 17}, **settings) as server:
        server.serve([(text(2), greedy(22)), (text(9), greedy(15))]).assert_matches_reference(head)
