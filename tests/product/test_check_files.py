"""How `graph-proposer check` reads a checkpoint: formats, damage, limits and the Hub."""

import json
import os
import tracemalloc
from pathlib import Path

import pytest
import torch

from graph_proposer.families import check as checking
from tests.engine import models
from tests.product.checkpoints import (
    GLM,
    HEAD,
    KEPT,
    T2D,
    changed,
    only_problem,
    save_shards,
)
from tests.support.heads import random_head
from tests.support.hub import NAME, serve_hub


def nested(depth):
    return ('{"a":' * depth + "1" + "}" * depth).encode()


def with_length(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("name", "content", "length", "words"),
    [
        ("config.json", nested(100_000), None, "nested deeper than the limit of 32"),
        ("config.json", nested(33), None, "nested deeper than the limit of 32"),
        ("config.json", b"{", 10**9, "the limit is 16.0 MiB"),
        ("config.json", b'{"a":[' + b"[]," * 3_000_000 + b"[]]}", None, "limit of 2,000,000"),
        ("model.safetensors.index.json", b"{", 10**9, "the limit is 64.0 MiB"),
        ("model.safetensors", with_length(nested(100_000)), None, "nested too deep"),
        ("model.safetensors", (10**9 - 8).to_bytes(8, "little"), 10**9, "header is too big"),
    ],
    ids=range(7),
)
def test_past_a_limit(check, target, tmp_path, name, content, length, words):
    check(target, models.save(HEAD, tmp_path))  # so that no import is counted
    (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / name, length or len(content))
    tracemalloc.start()
    try:
        report, (_, peak) = check(target, tmp_path), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert words in only_problem(report)[2] and peak < 32 * 2**20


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
    models.save(HEAD, tmp_path / "eagle3")
    assert "in the subfolder 'eagle3'" in only_problem(check(target, tmp_path))[2]
    assert check(target, tmp_path / "eagle3")["problems"] == []
    (tmp_path / "config.json").write_text(json.dumps(HEAD.config), encoding="utf-8-sig")
    assert "byte order mark" in only_problem(check(target, tmp_path))[2]
    assert "is a file" in only_problem(check(target, tmp_path / "config.json"))[2]


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path) as hub:
        yield hub


def test_of_a_target_on_the_hub_only_the_mtp_head_is_read(check, hub):
    folder, sent = hub.folder("main"), hub.sent
    broken = changed(GLM, {"model.layers.8.enorm.weight": torch.full([64], torch.nan)})
    save_shards(broken, folder, lambda name: not name.startswith(("model.layers.7.", "model.layers.8.")))
    assert "enorm" in only_problem(check(NAME))[2]
    head_bytes = sum(x.nbytes for name, x in GLM.tensors.items() if ".layers.8." in name)
    header = 100_001  # what huggingface_hub asks for, in the hope that it holds the header
    assert "model-1.safetensors" not in sent and sum(sent["model-2.safetensors"]) < 1.1 * head_bytes + header


def test_a_head_on_the_hub(check, target, hub):
    """The mock sends no X-Linked-Size, like some mirrors."""
    models.save(HEAD, hub.folder("main"))
    assert check(target, NAME)["problems"] == []
    models.save(changed(HEAD, {"d2t": KEPT, "t2d": T2D}), hub.folder("ids"))
    assert "Subtract arange" in only_problem(check(target, NAME, "--head-revision", "ids"))[2]
    file = Path(models.save(HEAD, hub.folder("cut")), "model.safetensors")
    os.truncate(file, file.stat().st_size - 1)
    assert "is truncated" in only_problem(check(target, NAME, "--head-revision", "cut"))[2]
    models.save(HEAD, hub.folder("deep") / "eagle3")
    assert "in the subfolder 'eagle3'" in only_problem(check(target, NAME, "--head-revision", "deep"))[2]


def test_a_head_inside_the_target_has_its_revision(check, hub):
    models.save(changed(GLM, without=["layers.8."]), hub.folder("main"))
    models.save(GLM, hub.folder("v1"))
    assert only_problem(check(NAME))[1] == "no_mtp_head"
    assert check(NAME, "--revision", "v1")["problems"] == check(NAME, NAME, "--revision", "v1")["problems"] == []
