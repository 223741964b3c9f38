"""`graph-proposer check` against real engines."""

import io
import json
import sys
from contextlib import redirect_stdout

import pytest

from graph_proposer.cli import main
from tests.engine import families, models
from tests.engine.harness import MAX_MODEL_LEN, K
from tests.engine.live import greedy, live, text
from tests.engine.test_checkpoints import hub  # noqa: F401
from tests.engine.test_handover import CHECKPOINTS, FLAGS, with_config
from tests.product.checkpoints import HEAD, OVERRIDDEN, PROBLEMS, SOUND, TARGET, changed, speculators
from tests.support.hub import NAME

pytestmark = pytest.mark.slow


def beside_the_target(head):
    return lambda: families.Pair(None, TARGET, head)


PAIRS = {
    **{name: beside_the_target(head) for name, (_, head) in SOUND.items()},
    **{f"sets {next(iter(keys))}": beside_the_target(head) for keys, head in OVERRIDDEN},
    **{f"{outcome} {i} {code}": beside_the_target(head) for i, (outcome, code, _, head) in enumerate(PROBLEMS)},
    **families.FAMILIES,
    **CHECKPOINTS,
    "several MTP modules": lambda: families.qwen3_5(modules=3),
    "a target with no auxiliary states": lambda: families.Pair(
        None, changed(families.ernie().target, num_hidden_layers=2), changed(HEAD, **{"target_layer_ids": [-1, 0, 1]})
    ),
    "a target that vLLM lacks": lambda: families.Pair(
        None, changed(TARGET, architectures=["OtherForCausalLM"], model_type="other"), HEAD
    ),
    "a head with dynamic RoPE": lambda: with_config(
        families.eagle(), rope_scaling={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=48
    ),
}


def check(*arguments):
    with redirect_stdout(io.StringIO()) as output:  # under capsys, vLLM's logger would keep a stream that gets closed
        try:
            main(["check", *filter(None, arguments), "--json", "--skip-tokenizer-init"])
        except SystemExit as stop:
            assert stop.code == 1
    return json.loads(output.getvalue())


def engines_verdict(target, head, method):
    """Who drafted a request, or None if the engine failed."""
    try:
        with live(target, head, f"graph_{method}", enforce_eager=True, compilation_config=None) as server:
            server.generate([(text(5), greedy(3))])
            backend, reason, *_ = server.state()
    except Exception as error:
        print("the engine says:", repr(error)[:600], file=sys.stderr)
        return None
    return ("stock", reason) if backend == "stock" else ("graph", None)


@pytest.mark.parametrize("name", PAIRS)
def test_the_verdict_is_what_the_engine_does(tmp_path, name):
    target, head = PAIRS[name]().save(tmp_path)
    report = check(target, head, "--dtype", "float32", "--max-model-len", str(MAX_MODEL_LEN), "--spec-tokens", str(K))
    served = report["served"] and (report["served"]["by"], report["served"]["reason"])
    assert served == engines_verdict(target, head, report["family"] or "eagle3"), report["problems"]
    assert served or not report["ok"]


@pytest.mark.parametrize(("reason", "flags", "speculative"), FLAGS, ids=[str(row[0]) for row in FLAGS])
def test_flags_in_yaml(folders, tmp_path, reason, flags, speculative):
    """The engine is held to the same rows in test_handover.py."""
    settings = flags | {"port": 8001, "speculative-config": {"model": folders["none"]} | speculative}
    (tmp_path / "serve.yaml").write_text(json.dumps(settings))
    report = check(folders["target"], "--config", str(tmp_path / "serve.yaml"))
    assert (report["served"]["by"], report["served"]["reason"]) == ("stock" if reason else "graph", reason)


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


def test_a_speculators_head_alone(hub, tmp_path):  # noqa: F811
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
