"""Control rounds catch a fault in stock's graphs, with no option set. Data parallelism is in test_data_parallel.py."""

import pytest

from graph_proposer.reasons import NoControls, NoGraphs
from tests.engine import controls, models
from tests.engine.checking import check
from tests.engine.controls import acceptance, counted
from tests.engine.harness import engine
from tests.engine.live import greedy, text

pytestmark = pytest.mark.slow

PROMPTS = [{"prompt_token_ids": text(length, length)} for length in (3, 5, 8, 9)]


def serve(llm, max_tokens):
    """Returns the answers, and a report from each rank that drafts."""
    llm.collective_rpc(controls.record)
    outputs = llm.generate(PROMPTS, greedy(max_tokens), use_tqdm=False)
    return [output.outputs[0].token_ids for output in outputs], list(filter(None, llm.collective_rpc(controls.report)))


def assert_a_fault_is_caught(llm):
    answers, sound = serve(llm, 40)
    assert all(rank["handed_over"] and not counted(rank, "audits") for rank in sound)

    llm.collective_rpc(controls.freeze_lengths)
    faulty_answers, ranks = serve(llm, 40)
    assert acceptance(*ranks) < 0.8 * acceptance(*sound)
    while not counted(ranks[0], "audits"):
        assert counted(ranks[0], "stock_rounds").total() < 300
        _, ranks = serve(llm, 40)

    later_answers, later = serve(llm, 40)
    assert answers == faulty_answers == later_answers
    assert acceptance(*later) == pytest.approx(acceptance(*sound), rel=0.03)
    for before, after in zip(ranks, later, strict=True):
        assert counted(after, "audits") == {"mismatch": 1}
        assert set(counted(after, "stock_rounds") - counted(before, "stock_rounds")) == {"eager"}
    rows, accepted = counted(later[0], "control_rows"), counted(later[0], "control_accepted")
    assert accepted["graph"] / rows["graph"] < accepted["control"] / rows["control"]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return models.save(controls.windowed_head(), tmp_path_factory.mktemp("head"))


@pytest.mark.next_vllm
@pytest.mark.soak
def test_a_block_draft(folders, tmp_path, log):
    with engine(folders["target"], models.save(controls.windowed_block(), tmp_path), "graph_dflash") as llm:
        assert_a_fault_is_caught(llm)
    assert log.text.count("retired stock's graphs") == 1


def test_beside_a_kv_connector(folders, head, tmp_path):
    transfer = {
        "kv_connector": "RecordingConnector",
        "kv_connector_module_path": "tests.engine.connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    with engine(folders["target"], head, kv_transfer_config=transfer, enable_prefix_caching=False) as llm:
        assert_a_fault_is_caught(llm)


@pytest.mark.parametrize("parallelism", ["pipeline_parallel_size", "tensor_parallel_size"])
def test_on_two_ranks(folders, head, parallelism):
    with engine(folders["target"], head, **{parallelism: 2}) as llm:
        assert_a_fault_is_caught(llm)


def test_rows_that_lookup_replaced_do_not_count(folders, head):
    """The target's text runs in cycles. So once a prompt holds its own answer, lookup has a match in every round."""
    with engine(folders["target"], head, options={"lookup": 1}) as llm:
        answers, _ = serve(llm, 40)
        prompts = [{"prompt_token_ids": [*answer, answer[0]]} for answer in answers]
        llm.collective_rpc(lambda worker: worker.model_runner.speculator.reset_state())
        (before,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.proposer.counts.of("control_rows"))
        for _ in range(5):
            llm.generate(prompts, greedy(34), use_tqdm=False)
        (counts, trial) = llm.collective_rpc(
            lambda worker: ((proposer := worker.model_runner.speculator.proposer).counts, proposer.control.trial)
        )[0]
    assert trial.rounds >= 16 and counts.of("lookup_rows").total() > 100 and counts.of("control_rows") == before


def config_of(folders, head, speculative, **flags):
    from vllm import EngineArgs

    speculative = {"method": "graph_eagle3", "model": head, "num_speculative_tokens": 3} | speculative
    arguments = EngineArgs(folders["target"], skip_tokenizer_init=True, speculative_config=speculative, **flags)
    return arguments.create_engine_config()


DRAFT_EAGER = {"enforce_eager": True}
TURNED_OFF = {"speculator_options": {"control_rounds": False}}
PRODUCER, CONSUMER = (
    {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": role}}
    for role in ("kv_producer", "kv_consumer")
)
ASCEND = {"heeds_enforce_eager": True}


@pytest.mark.parametrize(
    ("flags", "speculative", "rules", "reason", "is_advised"),
    [
        ({}, {}, {}, None, False),
        (CONSUMER, {}, {}, None, False),
        (PRODUCER, DRAFT_EAGER, {}, NoControls.ONLY_PREFILLS, False),
        ({}, TURNED_OFF, {}, NoControls.TURNED_OFF, False),
        ({}, {}, {"needs_graphs": True}, NoControls.NEEDS_GRAPHS, False),
        ({"enforce_eager": True}, DRAFT_EAGER, ASCEND, NoGraphs.ENFORCE_EAGER, False),
        ({}, DRAFT_EAGER, {}, None, True),
        ({}, DRAFT_EAGER, ASCEND, NoGraphs.DRAFT_ENFORCE_EAGER, True),
        ({}, DRAFT_EAGER, ASCEND | {"needs_enforce_eager": True}, NoGraphs.DRAFT_ENFORCE_EAGER, False),
    ],
)
def test_what_the_settings_say(folders, head, monkeypatch, flags, speculative, rules, reason, is_advised):
    from graph_proposer.engine.control import can_drop_enforce_eager, why_not_proven
    from graph_proposer.engine.platforms.default import GraphRules, VllmPlatform

    monkeypatch.setattr(VllmPlatform, "graph_rules", lambda config: GraphRules(**rules))
    config = config_of(folders, head, speculative, **flags)
    assert (why_not_proven(config), can_drop_enforce_eager(config)) == (reason, is_advised)


@pytest.mark.parametrize("flag", ["enable_elastic_ep", "enable_fault_tolerance"])
def test_ranks_that_may_change_are_left_out(folders, head, flag):
    from graph_proposer.engine.settings import read_settings

    config = config_of(folders, head, {})
    setattr(config.parallel_config, flag, True)  # vLLM takes these flags only with kernels that the host lacks
    assert read_settings(config).no_controls is NoControls.CHANGING_RANKS


def test_an_eager_draft_is_obeyed_and_told_once_that_it_need_not_be(folders, log):
    with engine(folders["target"], folders["some"], speculative=DRAFT_EAGER) as llm:
        _, (rank,) = serve(llm, 8)
    assert log.text.count("You can drop it from --speculative-config") == 1 and not counted(rank, "replays")


@pytest.mark.parametrize(
    ("flags", "summary"),
    [
        ([], "will be proven at start-up, by the self-check"),
        (["--enable-lora"], "will be proven on live traffic, by control rounds"),
        (["--enable-lora", "--enforce-eager"], "not proven, because of enforce_eager"),
        (
            ["-sc.enforce_eager", "true"],
            "not proven, because of enforce_eager in --speculative-config, which you can drop",
        ),
    ],
)
def test_check_says_whether_the_graphs_will_be_proven(folders, flags, summary):
    graphs = check(folders["target"], folders["some"], *flags)["graphs"]
    assert (graphs["summary"], graphs["proven"]) == (summary, summary.startswith("will"))
