"""`graph-proposer check`."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from graph_proposer.cli import main
from tests.engine import models
from tests.product.checkpoints import (
    AUX,
    DFLASH,
    EAGLE1,
    GLM,
    HEAD,
    OVERRIDDEN,
    PROBLEMS,
    QWEN3_5,
    SOUND,
    TARGET,
    changed,
    only_problem,
    speculators,
)

EXAMPLE = Path(__file__).parents[2] / "examples/smollm2-135m-eagle3"


@pytest.mark.parametrize("name", SOUND)
def test_sound_heads(check, target, tmp_path, name):
    family, head = SOUND[name]
    report = check(target, models.save(head, tmp_path))
    assert (report["family"], report["problems"]) == (family, [])


@pytest.mark.parametrize(("outcome", "code", "words", "head"), PROBLEMS, ids=[" ".join(row[1:3]) for row in PROBLEMS])
def test_each_problem_is_told_alone(check, target, tmp_path, outcome, code, words, head):
    *found, text = only_problem(check(target, models.save(head, tmp_path)))
    assert found == [outcome, code] and words in text


def test_the_example_under_a_multimodal_target_with_tied_embeddings(check, tmp_path, capsys):
    text = {"hidden_size": 576, "vocab_size": 49152, "num_hidden_layers": 30, "num_attention_heads": 9}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text, "tie_word_embeddings": True}))
    report = check(tmp_path, EXAMPLE)
    assert report["ok"] and report["rope"]["theta"] == 100000
    assert (report["aux_layers"]["ids"], report["aux_layers"]["is_default"]) == ([2, 15, 27], True)
    sharing = report["sharing"]
    assert (sharing["embed_tokens"], sharing["lm_head"], sharing["target_ties_embeddings"]) == ("target", "own", True)
    assert report["memory"]["kv_bytes_per_token"] == 2 * 3 * 64 * 2
    assert report["memory"]["weight_bytes"] == pytest.approx((EXAMPLE / "model.safetensors").stat().st_size, rel=0.01)
    main(["check", "--files-only", str(tmp_path), str(EXAMPLE)])
    text = capsys.readouterr().out
    assert "[2, 15, 27] of the target's 30: the default" in text and "the tensors were not compared" in text


@pytest.mark.parametrize(("overrides", "head"), OVERRIDDEN, ids=[str(*row[0]) for row in OVERRIDDEN])
def test_an_override_is_told_and_writing_it_down_cures(check, target, tmp_path, overrides, head):
    report = check(target, models.save(head, tmp_path))
    outcome, _, text = only_problem(report)
    assert (outcome, report["overrides"]) == ("warning", overrides) and json.dumps(*overrides) in text
    assert check(target, models.save(changed(head, **overrides), tmp_path))["problems"] == []


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ('"vocab_size" to 256', {"vocab_size": 256}),
        ("layer numbers", {AUX: [2, 4, 5]}),
        ("to [2, 3, 7]", {AUX: [2, 3, 7]}),
        ("one value", {"norm_output": True}),
        ("remove any fc", {"use_aux_hidden_state": None}),
        ("'EagleQwen2ForCausalLM'", {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}),
        ("norm_before_residual", {"norm_before_residual": True}),
        ("listed there", {"layer_types": ["sliding_attention"]}),
    ],
)
def test_a_cure_in_the_config_gives_a_clean_check(check, target, tmp_path, words, cure):
    (head,) = (row[3] for row in PROBLEMS if row[2] == words)
    text = only_problem(check(target, models.save(head, tmp_path)))[2]
    assert any(key.removesuffix("s") in text for key in cure)
    assert check(target, models.save(changed(head, **cure), tmp_path))["problems"] == []


@pytest.mark.parametrize("family", ["eagle3", "eagle", "mtp", "draft_model"])
def test_every_wrong_method(check, target, tmp_path, family):
    heads = {"eagle3": HEAD, "eagle": EAGLE1, "mtp": QWEN3_5, "draft_model": TARGET}
    head = models.save(heads.pop(family), tmp_path)
    for method in heads:
        outcome, code, text = only_problem(check(target, head, "--method", f"graph_{method}"))
        assert (outcome, code) == ("refused", "wrong_method") and f'"method" to "graph_{family}".' in text


def test_a_draft_with_another_tokenizer(check, tmp_path):
    target, draft = (models.save_with_tokenizer(TARGET, tmp_path / name) for name in ("target", "draft"))
    assert check(target, draft)["problems"] == []
    file = tmp_path / "draft/tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] = {token: -index % 256 for token, index in tokenizer["model"]["vocab"].items()}
    file.write_text(json.dumps(tokenizer))
    outcome, code, text = only_problem(check(target, draft))
    assert (outcome, code) == ("refused", "wrong_vocabulary") and "254 ids mean other tokens" in text


def test_a_speculators_head_names_its_target(check, target, tmp_path):
    head = speculators(norm_before_residual=True, speculators_config={"verifier": {"name_or_path": target}})
    report = check(models.save(head, tmp_path))
    assert (report["target"], report["family"], report["problems"]) == (target, "eagle3", [])


def test_a_target_whose_depth_is_a_pattern(check, tmp_path):
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*M-M*M-", "hidden_size": 64, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert check(tmp_path, models.save(HEAD, tmp_path / "head"))["aux_layers"]["ids"] == [2, 5, 7]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"graph-proposer {version('graph-proposer')}\n"


@pytest.mark.parametrize("model", [GLM, QWEN3_5])
def test_mtp(check, tmp_path, model):
    report = check(models.save(model, tmp_path))
    assert (report["family"], report["problems"]) == ("mtp", []) and report == check(tmp_path, tmp_path)


@pytest.mark.parametrize("model", [TARGET, changed(GLM, without=["layers.8."]), changed(TARGET, num_mtp_modules=3)])
def test_a_target_without_mtp(check, tmp_path, model):
    assert only_problem(check(models.save(model, tmp_path)))[1] == "no_mtp_head"


def test_a_window_that_is_the_targets_own(check, tmp_path):
    target = models.save(changed(TARGET, model_type="mistral", sliding_window=16), tmp_path / "target")
    report = check(target, models.save(changed(HEAD, sliding_window=16), tmp_path))
    assert only_problem(report)[:2] == ("warning", "ignored_setting") and not report["overrides"]


@pytest.mark.parametrize(
    ("method", "head"),
    [("eagle3", HEAD), ("eagle", EAGLE1), ("mtp", GLM), ("dflash", DFLASH), ("draft_model", TARGET)],
)
def test_a_new_architecture_is_not_a_fault(check, target, tmp_path, method, head):
    new = changed(head, architectures=["NewForCausalLM"], model_type="new")
    report = check(target, models.save(new, tmp_path), "--method", method)
    assert only_problem(report)[:2] == ("warning", "not_inspected")
