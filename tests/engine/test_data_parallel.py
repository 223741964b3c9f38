"""Two data-parallel ranks with expert parallelism. A rank that takes another path than its peer hangs both."""

import os
import random

import pytest

from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.serving.live_check import FIRST_CHECKS, VOTE_EVERY
from tests.engine import controls, families, faults, models
from tests.engine.controls import acceptance, counted
from tests.engine.deepseek import deepseek_v3, plain_attention
from tests.engine.images import SETTINGS, taking_images, waves as waves_with_an_image
from tests.engine.live import text
from tests.engine.two_ranks import EVERY_KIND, REQUESTS, Pair
from tests.engine.wiring import save_random
from tests.support.inside import set_up_again, settings_with
from tests.support.versions import vllm_is_at_least

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("SOAK_ROUNDS", 40))
ON_RANK_1 = {
    "a frozen length": lambda monkeypatch: faults.frozen_length(monkeypatch, 1),
    "an exception in a capture": lambda monkeypatch: faults.exception(monkeypatch, 3),
    "an exception in the round": lambda monkeypatch: monkeypatch.setattr(GatherReader, "open", None),
}


def plant_on_rank_1(worker, name):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if worker.parallel_config.data_parallel_rank == 1:
            ON_RANK_1[name](monkeypatch)
        set_up_again(worker)


def check_without_audits(worker):
    """As under default settings."""
    speculator = worker.model_runner.speculator
    worker.patches = pytest.MonkeyPatch()
    worker.patches.delattr(speculator.proposer.setup.live_check, "begin")  # which the recorder has replaced
    for owner in (speculator.platform, speculator.proposer.setup):
        worker.patches.setattr(owner, "settings", settings_with(speculator, backend="replay", buckets=[1, 3]))
    set_up_again(worker)


def begin_first_checks(worker):
    live_check = worker.model_runner.speculator.proposer.setup.live_check
    del live_check.begin
    live_check.begin()


def stop_checking(worker):
    worker.patches.undo()
    set_up_again(worker)
    worker.skip_first_checks()


def update_rank(worker, rank):
    if worker.parallel_config.data_parallel_rank == rank:
        worker.model_runner.speculator.model.load_state_dict({}, strict=False)


def misread_on_rank_1(worker):
    if worker.parallel_config.data_parallel_rank == 1:
        faults.misreading(next_tokens=lambda tokens: tokens ^ 1)(worker.patches)
    set_up_again(worker)


def take_images(worker, is_on):
    """Without them, the head is one like GLM-4's, which ingests its own prompts."""
    worker.model_runner.speculator.supports_mm_inputs = is_on


def announce_an_update(worker, data_parallel_rank):
    if worker.parallel_config.data_parallel_rank == data_parallel_rank:
        worker.model_runner.speculator.model.process_weights_after_loading()


def assert_replayed(ranks):
    assert all(rank["handed_over"] is None and rank["idle_steps"] for rank in ranks)
    assert all(sum(step["replays"] for step in rank["steps"]) > 3 for rank in ranks)


def assert_passes_its_first_checks(pair):
    pair.on_workers(begin_first_checks)
    for rank in pair.serve(*EVERY_KIND):
        assert rank["handed_over"] is None and rank["counts"]["stock_rounds", "eager"] >= 2


class TestAHeadWithExperts:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        """Qwen3.5 MoE. The last request has an image."""
        folder, requests = tmp_path_factory.mktemp("experts"), [*REQUESTS, (waves_with_an_image()[1][0][0], 10)]
        with pytest.MonkeyPatch.context() as monkeypatch:
            target = models.save(taking_images(families.qwen3_5(experts=True).target, monkeypatch), folder)
            with Pair(folder, target, None, "mtp", {"audit": 3}, requests, **SETTINGS) as pair:
                yield pair

    @pytest.fixture(params=[True, False], ids=["takes images", "text alone"])
    def pair(self, server, request):
        server.on_workers(take_images, request.param)
        return server

    def test_an_image_on_one_rank(self, server):
        """On each rank beside an idle one, and then beside one that decodes."""
        image = len(REQUESTS)
        ranks = server.serve([(image, 0)], [(image, 1)], [(0, 0), (2, 1), (image, 1)])
        assert_replayed(ranks)
        assert not any(step["replays"] for rank in ranks for step in rank["steps"] if not step["steady"])

    def test_it_drafts_as_a_single_rank_does(self, pair):
        ranks = pair.serve(*EVERY_KIND)
        assert_replayed(ranks)
        assert [rank["buckets"] for rank in ranks] == [[1, 3]] * 2
        assert all("oversize_batch" in rank["fallbacks"] for rank in ranks), "a rank took its bucket from its own batch"
        assert all(x["counts"]["audits", "passed"] and not x["counts"]["audits", "mismatch"] for x in ranks)

    @pytest.mark.next_vllm
    def test_a_chunked_prompt_beside_an_idle_rank(self, pair):
        """From vLLM 0.36 on, both ranks skip the drafts of an unfinished prompt. An idle one that drafts hangs both."""
        _, idle = pair.serve([(2, 0)])
        assert (0 in idle["idle_steps"]) == vllm_is_at_least("0.36")

    def test_nothing_hangs_in_mixed_rounds(self, pair):
        rng, rounds = random.Random(0), 0
        while rounds < ROUNDS / 2:  # of each kind of head
            wave = [(rng.randrange(len(REQUESTS)), rng.randrange(2)) for _ in range(rng.randint(1, 7))]
            rounds += max(len(rank["steps"]) for rank in pair.serve(wave))

    @pytest.fixture
    def checking(self, server):
        server.on_workers(take_images, False)  # so only the checks give a step to stock
        server.on_workers(check_without_audits)
        yield server
        server.on_workers(stop_checking)

    def test_an_idle_rank_joins_the_checks_also_of_an_update_that_it_has_not_heard_of(self, checking):
        def stocks_rounds(wave=((0, 0),)):
            """Returns how many stock has drafted so far on rank 0. By default, rank 1 is idle meanwhile."""
            counts = checking.serve(wave)[0]["counts"]
            assert not counts["audits", "mismatch"]
            return sum(count for (name, *_), count in counts.items() if name == "stock_rounds")

        def once_the_checks_are_over(rounds):
            while (later := stocks_rounds()) > rounds:
                rounds = later
            return rounds

        rounds = once_the_checks_are_over(stocks_rounds([(0, 0), (1, 0), (3, 0)]))
        for rank in (1, 0):
            checking.on_workers(update_rank, rank)
            assert any(stocks_rounds() > rounds for _ in range(VOTE_EVERY // 4))
            before, rounds = rounds, once_the_checks_are_over(rounds)
            assert rounds >= before + FIRST_CHECKS

    def test_a_step_that_one_rank_misreads_hands_both_over(self, checking):
        checking.on_workers(misread_on_rank_1)
        ranks = checking.serve(*[[(0, 1)], [(1, 0), (4, 1)]] * 3)
        assert [rank["handed_over"] for rank in ranks] == ["audit"] * 2

    @pytest.mark.parametrize(("fault", "buckets"), list(zip(ON_RANK_1, [[3], [1], None], strict=True)))
    def test_a_fault_on_one_rank_takes_both_down_alike(self, server, fault, buckets):
        server.on_workers(take_images, False)  # or stock would answer more of the steps
        server.on_workers(plant_on_rank_1, fault)
        assert [rank["buckets"] for rank in server.serve(*EVERY_KIND[1:3])] == [buckets] * 2


@pytest.mark.next_vllm
def test_a_stand_alone_draft(tmp_path):
    target, draft = families.glm4_moe().target, families.FAMILIES["draft model, Qwen3"]().draft
    folders = models.save(target, tmp_path / "target"), models.save(draft, tmp_path / "draft")
    with Pair(tmp_path, *folders, "draft_model", {"strict": True}) as pair:
        assert_replayed(pair.serve(*EVERY_KIND))
        assert_passes_its_first_checks(pair)


@pytest.mark.soak
def test_a_dense_head_needs_no_other_rank(tmp_path):
    """The target's experts tie the ranks together. A head of two layers also runs stock's prefill, on one rank."""
    save_random("qwen3_moe", tmp_path / "target", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    head = models.save(families.eagle3().draft, tmp_path / "head")
    with Pair(tmp_path, str(tmp_path / "target"), head, "eagle3", {"strict": True, "buckets": [5]}) as pair:
        ranks = pair.serve(*EVERY_KIND)
        assert_passes_its_first_checks(pair)
    assert_replayed(ranks)
    assert all((step["replays"], step["fallbacks"]) == (1, 0) for x in ranks for step in x["steps"] if step["steady"])


def test_control_rounds_with_an_idle_rank_and_an_update_that_it_hears_late(tmp_path):
    """DeepSeek's head has experts, and goes to stock. Only the busy rank's graphs are faulty."""
    target, _ = deepseek_v3().save(tmp_path)
    requests, on_rank_0 = [(text(length, length), 60) for length in (3, 5, 8, 9)], [(index, 0) for index in range(4)]
    with plain_attention(), Pair(tmp_path, target, None, "mtp", {}, requests) as pair:
        sound = pair.serve(on_rank_0, [(0, 0), (1, 1), (2, 1)])
        pair.on_workers(announce_an_update, 0)
        updated = pair.serve(on_rank_0)
        pair.on_workers(announce_an_update, 1)
        pair.on_workers(controls.freeze_lengths, 0)
        faulty = ranks = pair.serve(on_rank_0, is_sound=False)
        while not counted(ranks[0], "audits"):
            assert counted(ranks[0], "stock_rounds").total() < 400
            ranks = pair.serve(on_rank_0, is_sound=False)
        later = pair.serve(on_rank_0, [(0, 0), (1, 1)])  # which holds every draft to stock's again
    assert [[rank["trials"] for rank in each] for each in (sound, updated, faulty)] == [[1, 1], [2, 2], [3, 3]]
    assert faulty[1]["idle_steps"] and acceptance(faulty[0]) < 0.9 * acceptance(updated[0])
    for before, after in zip(ranks, later, strict=True):
        assert counted(after, "audits") == {"mismatch": 1}
        assert set(counted(after, "stock_rounds") - counted(before, "stock_rounds")) == {"eager"}


def count_passes(worker):
    """From now on, each idle step is recorded as the number of the head's passes in it."""
    speculator, passes = worker.model_runner.speculator, []
    own_propose, forward = speculator.stock.own_propose, speculator.model.forward
    speculator.model.forward = lambda **inputs: passes.append(1) or forward(**inputs)

    def counting(**arguments):
        passes.clear()
        drafts = own_propose(**arguments)
        if arguments.get("dummy_run"):
            worker.idle_steps[-1] = len(passes)
        return drafts

    speculator.stock.own_propose = counting


def test_an_idle_rank_runs_as_few_of_stocks_steps_as_a_busy_one(tmp_path):
    """The head has experts, so one more pass on the idle rank would hang both."""
    target, _ = deepseek_v3().save(tmp_path)
    with plain_attention(), Pair(tmp_path, target, None, "mtp", {"head_steps": 2}, REQUESTS[:2]) as pair:
        pair.on_workers(count_passes)
        _, idle = pair.serve([(0, 0), (1, 0)], is_sound=False)
    assert idle["handed_over"] and max(idle["idle_steps"]) == 2


@pytest.mark.soak
def test_with_a_dense_head_each_rank_draws_its_own_control_rounds(tmp_path):
    """So one rank drafts eagerly while the other replays, both with the padding that they agreed for the target."""
    save_random("qwen3_moe", tmp_path / "target", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    head = models.save(controls.windowed_head(), tmp_path / "head")
    with Pair(tmp_path, str(tmp_path / "target"), head, "eagle3", {}) as pair:
        ranks = pair.serve(*EVERY_KIND, *EVERY_KIND)
    assert all(rank["handed_over"] and set(counted(rank, "control_rows")) == {"graph", "control"} for rank in ranks)
