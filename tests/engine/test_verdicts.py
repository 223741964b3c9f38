"""`graph-proposer check` against real engines."""

import json
import sys

import pytest
import torch

from graph_proposer.cli import main
from tests.engine import families, models
from tests.engine.checking import AS_THE_ENGINE, check, engines_verdict, served
from tests.engine.deepseek import deepseek_v3, plain_attention
from tests.engine.families import qwen3_next
from tests.engine.handovers import CHECKPOINTS, FLAGS, with_config
from tests.engine.hub import hub as hub
from tests.product.checkpoints import (
    AUX,
    BIASED_MTP,
    DFLASH,
    DFLASH2_WITHOUT_SIZES,
    HEAD,
    KEPT,
    MISFITS,
    OVERRIDDEN,
    PROBLEMS,
    SOUND,
    TARGET,
    changed,
    only_problem,
    save_shards,
    speculators,
)
from tests.support.hub import NAME

pytestmark = pytest.mark.slow

DYNAMIC_ROPE = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}


def beside_the_target(head):
    return lambda: families.Pair(None, TARGET, head)


PAIRS = {
    **{name: beside_the_target(head) for name, (_, head) in SOUND.items()},
    **{f"sets {next(iter(keys))}": beside_the_target(head) for keys, head in OVERRIDDEN},
    **{
        f"{outcome} {code} {words} {i}": beside_the_target(x)
        for i, (outcome, code, words, x) in enumerate(PROBLEMS + MISFITS)
    },
    **{f"refused DFlash2 {i}": beside_the_target(x) for i, x in enumerate(DFLASH2_WITHOUT_SIZES)},
    "several MTP modules": lambda: families.qwen3_5(modules=3),
    "an MTP bias": lambda: families.Pair(None, BIASED_MTP, None),
    "a target with no auxiliary states": lambda: families.Pair(
        None, changed(families.ernie().target, num_hidden_layers=2), changed(HEAD, **{"target_layer_ids": [-1, 0, 1]})
    ),
    "a target that vLLM lacks": lambda: families.Pair(
        None, changed(TARGET, architectures=["OtherForCausalLM"], model_type="other"), HEAD
    ),
    "a head with dynamic RoPE": lambda: with_config(families.eagle(), **DYNAMIC_ROPE, max_position_embeddings=48),
    "dynamic RoPE that never rescales": lambda: with_config(families.FAMILIES["draft model, Llama"](), **DYNAMIC_ROPE),
}
# The start of a pair's name -> the engine's words, where vLLM fails by itself and check says why in its own.
VLLMS_CAUSES = {
    "refused unsupported 'peagle'": "P-EAGLE (parallel drafting EAGLE-3) is not supported",
    "refused unreadable 'architectures'": "Embedding models do not support",  # which is what it takes the head for
    "refused unreadable hidden_size": "'hidden_size' expected int",
    "refused unreadable limit is 2147483647": "derived_max_model_len_and_key",
    "a target with no auxiliary states": "does not support EAGLE3 interface",
}
# test_families.py, test_qwen3_next.py and test_handover.py hold the engine to these.
KNOWN = {
    **{name: (pair, None) for name, pair in (families.FAMILIES | {"Qwen3-Next": qwen3_next}).items()},
    **{reason: (pair, reason) for reason, pair in CHECKPOINTS.items()},
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_verdict_is_what_the_engine_does(tmp_path, name):
    paths = PAIRS[name]().save(tmp_path)
    report = check(*paths, *AS_THE_ENGINE)
    method = report["family"] or "eagle3"
    if served(report):
        assert not name.startswith("refused") and served(report) == engines_verdict(*paths, method)
        return
    with pytest.raises(Exception) as failure:  # its words are compared below
        engines_verdict(*paths, method)
    cause, *_ = (problem["message"] for problem in report["problems"] if problem["stops_start_up"])
    cause = cause.removeprefix("vLLM refuses this pair with these flags: ").removesuffix(" [...]")
    cause = next((words for start, words in VLLMS_CAUSES.items() if name.startswith(start)), cause)
    assert not report["ok"] and cause in " ".join(str(failure.value).split())


@pytest.mark.parametrize("name", KNOWN)
def test_a_pair_that_other_tests_serve(tmp_path, name):
    pair, reason = KNOWN[name]
    report = check(*pair().save(tmp_path), *AS_THE_ENGINE)
    assert report["ok"] and served(report) == ("stock" if reason else "graph", reason)


def test_deepseek(tmp_path):
    paths = deepseek_v3().save(tmp_path)
    with plain_attention():
        assert served(check(*paths, *AS_THE_ENGINE)) == engines_verdict(*paths, "mtp")
    report = check(*paths, *AS_THE_ENGINE)  # the host platform has no kernels to start this one with
    assert (report["problems"], served(report)) == ([], ("stock", "latent attention (MLA)"))


def test_the_way_through_a_refusal(folders, tmp_path):
    waive = "-sc.speculator_options.check_checkpoint", "false"
    paths = folders["target"], models.save(changed(HEAD, eagle_config={AUX: [1, 2, 6]}), tmp_path)
    report = check(*paths, *waive)
    assert only_problem(report)[:2] == ("warning", "ignored_setting")
    assert served(report) == engines_verdict(*paths, "eagle3", options={"check_checkpoint": False}) == ("graph", None)
    # vLLM's loader will not take this one either.
    report = check(folders["target"], models.save(changed(HEAD, head_dim=None), tmp_path), *waive)
    assert only_problem(report)[:2] == ("fault", "wrong_shape")


def test_a_missing_shard_is_served_by_nobody(folders, tmp_path):
    save_shards(HEAD, tmp_path, lambda name: "mlp" in name)
    (tmp_path / "model-2.safetensors").unlink()
    paths = folders["target"], str(tmp_path)
    report = check(*paths)
    assert only_problem(report)[:2] == ("fault", "missing_file") and served(report) is None
    with pytest.raises(Exception, match="referenced in index but missing"):
        engines_verdict(*paths, "eagle3")
    assert served(check(*paths, "--load-format", "dummy")) == ("graph", None)


def test_flags_that_change_what_is_loaded(folders, tmp_path):
    paths = folders["target"], models.save(changed(HEAD, without=["d2t"]), tmp_path)
    assert only_problem(check(*paths))[:2] == ("refused", "missing_d2t")
    report = check(*paths, "--load-format", "dummy")
    assert (report["problems"], served(report)) == ([], ("graph", None))

    shallow = models.save(changed(TARGET, num_hidden_layers=6), tmp_path / "shallow")
    head = models.save(changed(HEAD, **{AUX: [2, 4, 7]}), tmp_path)
    assert only_problem(check(shallow, head))[:2] == ("refused", "aux_layers")
    deeper = {"num_hidden_layers": 8, "layer_types": ["full_attention"] * 8}
    report = check(shallow, head, "--hf-overrides", json.dumps(deeper))
    assert (report["problems"], served(report)) == ([], ("graph", None)) and "of the target's 8" in str(report)


def test_nan_that_only_the_longer_search_of_check_finds(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("graph_proposer.engine.config.checkpoint._SCAN_BYTES", 0)
    weight = HEAD.tensors["midlayer.self_attn.q_proj.weight"].double()
    weight[-1, -1] = torch.nan
    head = models.save(changed(HEAD, {"midlayer.self_attn.q_proj.weight": weight}), tmp_path)
    assert only_problem(check(folders["target"], head))[:2] == ("fault", "not_finite")


def test_data_parallel_ranks_are_coupled_only_under_a_target_with_experts(tmp_path):
    consumer = json.dumps({"kv_connector": "ExampleConnector", "kv_role": "kv_consumer"})
    flags, draft = ("-dp", "2", "--kv-transfer-config", consumer), families.FAMILIES["draft model, Qwen3"]()
    assert served(check(*draft.save(tmp_path / "dense"), *flags)) == ("graph", None)
    beside_experts = draft._replace(target=families.glm4_moe().target).save(tmp_path)
    by, reason = served(check(*beside_experts, *flags, "--enable-expert-parallel"))
    assert by == "stock" and "may not agree" in reason


@pytest.mark.parametrize(
    "draft",
    [HEAD, DFLASH, speculators(norm_before_residual=True), SOUND["eagle-1"][1]],
    ids=["EAGLE-3", "DFlash", "speculators", "EAGLE-1"],
)
def test_target_and_head_swapped(folders, tmp_path, draft):
    report = check(models.save(draft, tmp_path), folders["target"])
    assert only_problem(report)[:2] == ("refused", "wrong_target") and served(report) is None


class TestAMethodWithoutThePrefix:
    def test_stock_drafts(self, folders):
        report = check(folders["target"], folders["none"], "-sc.method", "eagle3")
        assert only_problem(report)[:2] == ("warning", "stock_method") and served(report)[0] == "stock"

    def test_vllm_refuses_our_options(self, folders):
        report = check(folders["target"], folders["none"], "-sc.method", "eagle3", "-sc.speculator_options.window", "8")
        (fault,) = (problem for problem in report["problems"] if problem["severity"] == "fault")
        assert fault["code"] == "refused_by_vllm" and "speculator_options" in fault["message"]
        assert served(report) is None

    def test_nothing_is_overridden(self, folders, tmp_path):
        head = models.save(changed(HEAD, eagle_config={"norm_output": True}), tmp_path)
        report = check(folders["target"], head, "-sc.method", "eagle3")
        problems = [(problem["severity"], problem["code"]) for problem in report["problems"]]
        assert (problems, report["overrides"]) == ([("fault", "ignored_setting"), ("warning", "stock_method")], {})


def test_a_shortlist_with_no_token_of_the_heads(folders, tmp_path):
    unknown = sorted(set(range(models.VOCAB)) - set(KEPT.tolist()))
    paths, path = (folders["target"], models.save(HEAD, tmp_path)), tmp_path / "list.txt"
    path.write_text("\n".join(map(str, unknown)))
    report = check(*paths, "-sc.speculator_options.shortlist", str(path))
    assert only_problem(report)[:2] == ("refused", "empty_shortlist") and served(report) is None
    path.write_text("\n".join(map(str, [*unknown, int(KEPT[-1])])))
    assert check(*paths, "-sc.speculator_options.shortlist", str(path))["problems"] == []


def test_a_k_by_batch_size_that_vllm_drops(folders, tmp_path):
    schedule = "-sc", json.dumps({"num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 64, 0]]})
    with_experts = families.glm4_moe().save(tmp_path)
    assert only_problem(check(*with_experts, *schedule, "-dp", "2"))[:2] == ("warning", "ignored_schedule")
    assert check(*with_experts, *schedule)["problems"] == []
    assert check(folders["target"], folders["none"], *schedule, "-dp", "2")["problems"] == []


def test_k_given_twice(folders):
    report = check(folders["target"], folders["none"], "--spec-tokens", "2", "-sc.num_speculative_tokens", "2")
    outcome, code, words = only_problem(report)
    assert (outcome, code) == ("refused", "refused_by_vllm") and "mutually exclusive" in words


class TestTheKOfABlockDraft:
    @pytest.fixture
    def paths(self, folders, tmp_path):
        return folders["target"], models.save(changed(DFLASH, block_size=6), tmp_path)

    def test_check(self, paths):
        report = check(*paths)
        assert (report["problems"], report["served"]["k"]) == ([], 5)
        outcome, code, words = only_problem(check(*paths, "--spec-tokens", "3"))
        assert (outcome, code) == ("warning", "untrained_k") and '"num_speculative_tokens" to 5' in words


@pytest.mark.parametrize(("reason", "flags", "speculative"), FLAGS, ids=[str(row[0]) for row in FLAGS])
def test_flags_in_yaml(folders, tmp_path, reason, flags, speculative):
    """The engine is held to the same rows in test_handover.py."""
    settings = flags | {"port": 8001, "speculative-config": {"model": folders["none"]} | speculative}
    (tmp_path / "serve.yaml").write_text(json.dumps(settings))
    report = check(folders["target"], "--config", str(tmp_path / "serve.yaml"))
    assert served(report) == ("stock" if reason else "graph", reason)


@pytest.mark.parametrize(
    ("flags", "code", "words", "cure"),
    [
        (["--enable-lora", "-sc.speculator_options.strict", "true"], "strict", '"strict" to false', "false"),
        (["-tp", "3"], "refused_by_vllm", "tensor parallel size", "2"),
        (["--max-model-len", "999"], "refused_by_vllm", "max_model_len", "96"),
        (["-sc.speculator_options.window", "0"], "refused_by_vllm", "speculator_options.window must", "8"),
    ],
)
def test_a_flag_that_is_refused_and_its_cure(folders, flags, code, words, cure):
    report = check(folders["target"], folders["none"], *flags)
    (problem,) = report["problems"]
    assert (report["served"], problem["code"]) == (None, code) and words in problem["message"] + problem["cure"]
    assert check(folders["target"], folders["none"], *flags[:-1], cure)["problems"] == []


def test_a_quantized_cache(folders):
    flags = ["--kv-cache-dtype", "fp8"]
    assert check(folders["target"], folders["none"], *flags)["served"]["reason"] == "a quantized KV cache"
    assert check(folders["target"], folders["none"], *flags, "-sc.kv_cache_dtype", "auto")["served"]["by"] == "graph"


def test_a_speculators_head_alone(hub, tmp_path):
    models.save(TARGET, hub.folder("main"))
    proposal = {"proposal_methods": [{"speculative_tokens": 2}], "verifier": {"name_or_path": NAME}}
    head = models.save(speculators(norm_before_residual=True, speculators_config=proposal), tmp_path / "head")
    report = check(head)
    assert (report["target"], report["problems"], report["served"]["by"]) == (NAME, [], "graph")
    assert engines_verdict(head, None, "eagle3") == ("graph", None)


def test_without_vllm(folders, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    main(["check", folders["target"], folders["none"], "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["served"] is None
    with pytest.raises(SystemExit):
        main(["check", folders["target"], "-tp", "2"])
    assert "-tp is no flag of check's" in capsys.readouterr().err
