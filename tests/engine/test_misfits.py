"""What vLLM's own module and loader say of a draft's tensors, and whether the cures work."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.engine import families, models
from tests.engine.checking import AS_THE_ENGINE, check, engines_verdict, served
from tests.engine.deepseek import deepseek_v3
from tests.product.checkpoints import (
    BIASED_MTP,
    GLM,
    HEAD,
    MISFITS,
    MISNAMED,
    OVERRIDDEN,
    PROBLEMS,
    SOUND,
    TARGET,
    changed,
    only_problem,
    qkv_biases,
    renamed,
)

pytestmark = pytest.mark.slow

SETTING = re.compile(r'(?:[Ss]et|and) "([\w.]+)" to (?=[\d\[{"]|true|false)')


def settings_in(cure):
    """Returns what a cure says to set, as a reader would take it."""
    return {match[1]: json.JSONDecoder().raw_decode(cure, match.end())[0] for match in SETTING.finditer(cure)}


def cured(head, cure):
    settings = settings_in(cure)
    for key in [key for key in settings if "." in key]:
        section, leaf = key.split(".")
        settings[section] = head.config[section] | {leaf: settings.pop(key)}
    return changed(head, **settings)


@pytest.mark.parametrize(("outcome", "code", "words", "head"), MISFITS, ids=[" ".join(row[1:3]) for row in MISFITS])
def test_each_misfit_is_told_alone_and_a_setting_in_its_cure_works(folders, tmp_path, outcome, code, words, head):
    report = check(folders["target"], models.save(head, tmp_path))
    *found, text = only_problem(report)
    assert found == [outcome, code] and words in text and served(report) is None
    if settings_in(text) and "add zeros" not in text:
        report = check(folders["target"], models.save(cured(head, text), tmp_path / "cured"))
        assert (report["problems"], served(report)) == ([], ("graph", None))


@pytest.mark.parametrize(
    "words",
    ['"vocab_size" to 256', "to [2, 3, 7]", "listed there", "ascending", "[3, 1]", "10000", '"markov_rank" to 8'],
)
def test_a_setting_in_the_cure_of_a_config_works(folders, tmp_path, words):
    (head,) = (row[3] for row in PROBLEMS if row[2] == words)
    cure = only_problem(check(folders["target"], models.save(head, tmp_path)))[2]
    assert check(folders["target"], models.save(cured(head, cure), tmp_path / "cured"))["problems"] == []


@pytest.mark.parametrize("head", MISNAMED, ids=range(len(MISNAMED)))
def test_a_head_is_known_by_its_tensors_whatever_its_trainer_calls_it(folders, tmp_path, head):
    outcome, code, cure = only_problem(check(folders["target"], models.save(head, tmp_path)))
    assert (outcome, code) == ("refused", "unknown_architecture")
    paths = folders["target"], models.save(cured(head, cure), tmp_path / "cured")
    report = check(*paths)
    assert report["problems"] == [] and served(report) == engines_verdict(*paths, report["family"]) == ("graph", None)


def test_the_cure_for_biases_on_q_k_and_v_only(folders, tmp_path):
    head = changed(HEAD, qkv_biases("midlayer"))
    cure = only_problem(check(folders["target"], models.save(head, tmp_path)))[2]
    assert "o_proj.bias" in cure
    head = changed(cured(head, cure), {"midlayer.self_attn.o_proj.bias": torch.zeros(64)})
    assert check(folders["target"], models.save(head, tmp_path / "cured"))["problems"] == []


def test_the_cure_for_a_prefix(folders, tmp_path):
    report = check(folders["target"], models.save(renamed(HEAD, "fc.", "draft.fc."), tmp_path))
    assert {problem["cure"] for problem in report["problems"]} == {"Save the tensors without the prefix 'draft.'."}


@pytest.mark.parametrize(
    ("fault", "flag", "value"),
    [
        (["--max-model-len", "999"], "--max-model-len", "96"),
        (["--tensor-parallel-size", "3"], "--tensor-parallel-size", "2"),
    ],
)
def test_the_cure_for_the_target_names_its_flag(folders, fault, flag, value):
    (problem,) = check(folders["target"], folders["none"], *fault)["problems"]
    assert flag in problem["cure"] and check(folders["target"], folders["none"], flag, value)["problems"] == []


def test_the_cure_for_a_target_that_vllm_lacks(folders, tmp_path):
    target = models.save(changed(TARGET, architectures=["OtherForCausalLM"], model_type="other"), tmp_path)
    (problem,) = check(target, folders["none"])["problems"]
    assert '"architectures" and "model_type"' in problem["cure"]


@pytest.mark.parametrize(
    ("model", "part"),
    [
        (lambda: GLM, "experts.1.up_proj"),
        (lambda: GLM, "experts.0.down_proj"),
        (lambda: families.qwen3_5().target, "pre_fc_norm_hidden"),
        (lambda: deepseek_v3().target, "kv_b_proj"),
    ],
)
def test_an_mtp_head_that_lacks_a_tensor(tmp_path, model, part):
    outcome, code, text = only_problem(check(models.save(changed(model(), without=[part]), tmp_path), *AS_THE_ENGINE))
    assert (outcome, code) == ("refused", "missing_tensors") and part in text


def test_an_mtp_bias_that_vllm_drops(tmp_path):
    outcome, code, text = only_problem(check(models.save(BIASED_MTP, tmp_path)))
    assert (outcome, code) == ("refused", "ignored_tensors") and "eh_proj.bias" in text


def test_ascends_quantizer_may_add_biases(tmp_path):
    (tmp_path / "quant_model_description.json").write_text("{}")
    assert check(models.save(changed(GLM, {"model.layers.8.enorm.bias": torch.ones(64)}), tmp_path))["problems"] == []
    assert only_problem(check(models.save(BIASED_MTP, tmp_path)))[:2] == ("fault", "ignored_tensors")


def test_packed_weights_are_checked_for_presence(folders, tmp_path):
    """The quantizer's own file marks the head, since the host platform would refuse a quantization_config."""
    head = changed(SOUND["packed"][1], quantization_config=None)
    Path(models.save(head, tmp_path), "quantize_config.json").write_text("{}")
    assert check(folders["target"], str(tmp_path))["problems"] == []
    report = check(folders["target"], models.save(changed(head, without=["gate_proj"]), tmp_path))
    assert only_problem(report)[1] == "missing_tensors" and "midlayer.mlp.gate_proj" in only_problem(report)[2]


def test_no_sound_head_has_a_misfit(folders, tmp_path):
    heads = [head for name, (_, head) in SOUND.items() if name != "packed"]
    for index, head in enumerate(heads + [changed(head, **overrides) for overrides, head in OVERRIDDEN]):
        assert check(folders["target"], models.save(head, tmp_path / str(index)))["problems"] == []


def test_a_misfit_stops_the_engine_before_any_weights_load(folders, tmp_path, monkeypatch):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    monkeypatch.setattr(DefaultModelLoader, "load_weights", lambda *args: pytest.fail("Weights were loaded."))
    with pytest.raises(ValueError, match=r'(?s)missing_tensors: .*up_proj.*"check_checkpoint": false'):
        engines_verdict(folders["target"], models.save(changed(HEAD, without=["up_proj"]), tmp_path), "eagle3")


def test_check_leaves_nothing_behind(tmp_path):
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel, model_parallel_is_initialized
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    destroy_model_parallel()
    destroy_distributed_environment()
    _ROPE_DICT.clear()
    assert served(check(*families.glm4_moe().save(tmp_path))) == ("graph", None)
    assert not (_ROPE_DICT or model_parallel_is_initialized() or torch.distributed.is_initialized())
