"""`graph-proposer check`, and the same checks at start-up. No engine starts."""

import hashlib
import json
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from graph_proposer.checkpoint import check as checking
from graph_proposer.cli import main
from tests.engine import models
from tests.product.checkpoints import (
    AUX,
    GLM,
    HEAD,
    KEPT,
    PROBLEMS,
    QWEN3_5,
    SOUND,
    T2D,
    TARGET,
    changed,
)
from tests.support.heads import random_head

EXAMPLE = Path(__file__).parents[2] / "examples/smollm2-135m-eagle3"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Only a config: the target's weights are never needed."""
    folder = tmp_path_factory.mktemp("target with spaces")
    (folder / "config.json").write_text(json.dumps(TARGET.config))
    return str(folder)


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status = 0
        try:
            main(["check", "--json", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        report = json.loads(capsys.readouterr().out)
        assert status == int(not report["ok"]) == any(problem["severity"] == "fault" for problem in report["problems"])
        assert all(problem["cure"] for problem in report["problems"])
        return report

    return run


def only_problem(report):
    (problem,) = report["problems"]
    outcome = "refused" if problem["stops_start_up"] else problem["severity"]
    return outcome, problem["code"], f"{problem['message']} {problem['cure']}"


@pytest.mark.parametrize("name", SOUND)
def test_sound_heads(check, target, tmp_path, name):
    family, head = SOUND[name]
    report = check(target, models.save(head, tmp_path))
    assert (report["family"], report["problems"]) == (family, [])


# "refused" is a fault that stops start-up too.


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
    main(["check", str(tmp_path), str(EXAMPLE)])
    assert "[2, 15, 27] of the target's 30: the default" in capsys.readouterr().out


def test_the_wrong_method(check, target, tmp_path):
    report = check(target, models.save(HEAD, tmp_path), "--method", "graph_eagle")
    assert '"graph_eagle3"' in only_problem(report)[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_largest_number_is_finite_and_nan_is_not(check, target, tmp_path, dtype):
    for value, codes in ((-torch.finfo(dtype).max, []), (torch.nan, ["not_finite"]), (-torch.inf, ["not_finite"])):
        weight = torch.zeros(64, 192)
        weight[-1, -1] = value
        if value != -torch.inf or dtype != torch.float8_e4m3fn:  # which has no infinity
            report = check(target, models.save(changed(HEAD, {"fc.weight": weight.to(dtype)}), tmp_path))
            assert [problem["code"] for problem in report["problems"]] == codes


def test_a_large_head_is_sampled(check, target, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "_SCAN_BYTES", 1000)
    head = changed(random_head(intermediate_size=4096), {"norm.weight": torch.full([64], torch.nan)})
    report = check(target, models.save(head, tmp_path))
    assert only_problem(report)[1] == "not_finite"
    assert report["values"]["scanned_bytes"] < report["values"]["total_bytes"] / 4


def save_bin(content, folder, **options):
    (folder / "config.json").write_text(json.dumps(HEAD.config))
    torch.save(content, folder / "pytorch_model.bin", **options)
    torch.save(range(3), folder / "training_args.bin")
    return folder / "pytorch_model.bin"


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_bin_file(check, target, tmp_path, is_zip):
    tensors = HEAD.to(torch.bfloat16).tensors | {"t2d": T2D, "fc.weight": torch.ones(192, 64).T}
    save_bin(tensors, tmp_path, _use_new_zipfile_serialization=is_zip)
    assert check(target, tmp_path)["problems"] == []
    tensors["fc.weight"][-1, -1] = torch.nan
    file = save_bin(tensors, tmp_path, _use_new_zipfile_serialization=is_zip)
    assert only_problem(check(target, tmp_path))[1] == "not_finite"
    os.truncate(file, file.stat().st_size - 100)
    assert "truncated" in only_problem(check(target, tmp_path))[2]


def test_no_code_runs(check, target, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_bin({"fc.weight": MakesAFolder()}, tmp_path)
    (tmp_path / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    config = HEAD.config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "could run code" in only_problem(check(target, tmp_path))[2]
    assert not (tmp_path / "ran").exists()


def save_shards(checkpoint, folder, is_first):
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    index = {name: f"model-{2 - is_first(name)}.safetensors" for name in checkpoint.tensors}
    for file in set(index.values()):
        save_file({name: x for name, x in checkpoint.tensors.items() if index[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def test_shards_and_what_befalls_them(check, target, tmp_path):
    save_shards(HEAD, tmp_path, lambda name: "mlp" in name)
    assert check(target, tmp_path)["problems"] == []
    file = tmp_path / "model-2.safetensors"
    for length in (file.stat().st_size - 1, 100, 0):
        os.truncate(file, length)
        outcome, _, text = only_problem(check(target, tmp_path))
        assert outcome == "refused" and "'model-2.safetensors' is truncated" in text
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in only_problem(check(target, tmp_path))[2]
    file.unlink()
    assert only_problem(check(target, tmp_path))[:2] == ("fault", "missing_file")


def test_what_is_not_a_checkpoint(check, target, tmp_path):
    assert "There is no folder" in only_problem(check(target, tmp_path / "absent"))[2]
    assert "There is no config.json" in only_problem(check(target, tmp_path))[2]
    (tmp_path / "config.json").write_text(json.dumps(HEAD.config), encoding="utf-8-sig")
    assert "byte order mark" in only_problem(check(target, tmp_path))[2]
    assert "is a file" in only_problem(check(target, tmp_path / "config.json"))[2]


@pytest.mark.parametrize(("model", "part"), [(GLM, "experts.1.up_proj"), (QWEN3_5, "pre_fc_norm_hidden")])
def test_mtp(check, tmp_path, model, part):
    report = check(models.save(model, tmp_path))
    assert (report["family"], report["problems"]) == ("mtp", []) and report == check(tmp_path, tmp_path)
    outcome, code, text = only_problem(check(models.save(changed(model, without=[part]), tmp_path)))
    assert (outcome, code) == ("refused", "missing_tensors") and part in text


@pytest.mark.parametrize("model", [TARGET, changed(GLM, without=["layers.8."])])
def test_a_target_without_mtp(check, tmp_path, model):
    assert only_problem(check(models.save(model, tmp_path)))[1] == "no_mtp_head"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on this machine, with the one repository `owner/model`. Yields its folder and the bytes sent by file."""
    folder, sent = tmp_path / "repository", {}
    folder.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            if "/tree/" in self.path:
                files = [{"type": "file", "path": file.name, "size": 1, "oid": "0"} for file in folder.iterdir()]
                body = json.dumps(files).encode()
            else:
                body = (folder / name).read_bytes()
            if span := self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            self.send_response(206 if span else 200)
            digest = hashlib.sha256(body).hexdigest()
            for key, value in {"Content-Length": len(body), "ETag": digest, "X-Repo-Commit": "a" * 40}.items():
                self.send_header(key, value)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            sent.setdefault(name, []).append(len(body))
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": tmp_path / "cache"}
        for key, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, key, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, sent
        server.shutdown()


def test_of_a_target_on_the_hub_only_the_mtp_head_is_read(check, hub):
    folder, sent = hub
    broken = changed(GLM, {"model.layers.8.enorm.weight": torch.full([64], torch.nan)})
    save_shards(broken, folder, lambda name: not name.startswith(("model.layers.7.", "model.layers.8.")))
    assert "enorm" in only_problem(check("owner/model"))[2]
    head_bytes = sum(x.nbytes for name, x in GLM.tensors.items() if ".layers.8." in name)
    assert "model-1.safetensors" not in sent and sum(sent["model-2.safetensors"]) < 1.1 * head_bytes


def test_a_head_on_the_hub(check, target, hub):
    models.save(changed(HEAD, {"d2t": KEPT, "t2d": T2D}), hub[0])
    assert "Subtract arange" in only_problem(check(target, "owner/model"))[2]


@pytest.fixture
def start_up(target, tmp_path, monkeypatch, caplog):
    """Builds vLLM's speculative config, with the checks at the end of `configure`. Returns what they logged."""
    monkeypatch.setenv("GRAPH_PROPOSER_HOST", "1")
    from vllm.config import ParallelConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

    from graph_proposer.serving.frontend import checkpoint as checks

    stock = DraftModelSpeculatorConfig.configure.__func__

    def configure(cls, spec):
        stock(cls, spec)
        checks.check_at_start_up(spec)

    monkeypatch.setattr(DraftModelSpeculatorConfig, "configure", classmethod(configure))
    monkeypatch.setattr(checks, "logger", logging.getLogger(__name__))  # vLLM's do not reach caplog
    caplog.set_level(logging.INFO, __name__)

    def run(head, **arguments):
        caplog.clear()
        speculative = {"method": "eagle3", "model": models.save(head, tmp_path), "num_speculative_tokens": 3}
        engine = EngineArgs(target, skip_tokenizer_init=True, speculative_config=speculative, **arguments)
        engine.create_speculative_config(engine.create_model_config(), ParallelConfig())
        return [(record.levelname, record.message) for record in caplog.records if record.name == __name__]

    return run


@pytest.mark.slow
def test_start_up_refuses_only_what_cannot_draft(start_up, monkeypatch):
    ((level, summary),) = start_up(changed(HEAD, **{AUX: [1, 2, 3]}))
    assert level == "INFO" and "[1, 2, 3] of the target's 8: not the default [2, 4, 5]" in summary
    (level, warning), _ = start_up(changed(HEAD, eagle_config={AUX: [1, 2, 6]}))
    assert level == "WARNING" and "FAULT" in warning and "vLLM ignores the auxiliary layers" in warning

    unmapped = changed(HEAD, without=["d2t"])
    with pytest.raises(ValueError, match="no d2t"):
        start_up(unmapped)
    assert "are not checked" in start_up(unmapped, load_format="dummy")[0][1]
    monkeypatch.setattr(checking, "open_weights", lambda *arguments, **options: open("/"))  # noqa: SIM115
    assert "were not checked" in start_up(unmapped)[0][1]
    with pytest.raises(ValueError, match=r"hidden size 128, but .* has 64\. Use a head that was trained for"):
        start_up(random_head(hidden_size=128))
