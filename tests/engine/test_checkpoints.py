"""What start-up does with a draft's checkpoint: it rewires, refuses or warns."""

import json
import re

import huggingface_hub
import pytest
import torch

from tests.engine import families, models
from tests.engine.harness import assert_same_drafts, engine, run_engine
from tests.engine.hub import hub as hub
from tests.engine.mxfp8 import mxfp8_on_the_host as mxfp8_on_the_host, quantized
from tests.engine.wiring import run_strictly
from tests.product.checkpoints import AUX, DFLASH, EAGLE1, HEAD, TARGET, changed, ones, qkv_biases
from tests.support.heads import random_head
from tests.support.hub import NAME, Handler

pytestmark = pytest.mark.slow

WAIVED = {"speculator_options": {"check_checkpoint": False}}


def configure(target, head, method="graph_eagle3", speculative=None, **arguments):
    from vllm.config import ParallelConfig
    from vllm.engine.arg_utils import EngineArgs

    speculative = {"method": method, "model": head, "num_speculative_tokens": 3} | (speculative or {})
    engine = EngineArgs(target, skip_tokenizer_init=True, speculative_config=speculative, **arguments)
    return engine.create_speculative_config(engine.create_model_config(), ParallelConfig())


def test_a_miswired_head_drafts_as_it_was_trained(folders, tmp_path):
    misplaced = {"norm_before_residual": True, "norm_output": True}
    unannounced = dict.fromkeys(("norm_before_fc", "fc_norm", "attention_bias", "mlp_bias"), True)
    trained = random_head(**misplaced, **unannounced)
    saved = changed(trained, eagle_config=misplaced, **dict.fromkeys(misplaced | unannounced))
    run_strictly(folders["target"], models.save(saved, tmp_path)).assert_matches_reference(trained)


def test_an_eagle_head_with_unannounced_biases(folders, tmp_path):
    head = changed(families.eagle().draft, qkv_biases("layers.0"))
    ours = run_strictly(folders["target"], models.save(head, tmp_path / "as published"), "graph_eagle")
    cured = models.save(changed(head, qkv_bias=True), tmp_path / "cured")
    assert_same_drafts(ours, run_engine(folders["target"], cured, "eagle"))


@pytest.mark.parametrize(
    ("speculative", "flags"),
    [({}, {}), ({"draft_sample_method": "probabilistic"}, {}), ({}, {"enable_lora": True})],
    ids=["greedy", "sampled", "stock"],
)
def test_no_draft_comes_from_the_padding(folders, shared_run, tmp_path, speculative, flags):
    """One of the two extra rows would win every pick."""
    head, loud = models.partial_head(), 1e3 * torch.tensor([[1.0], [-1.0]]).expand(2, 64)
    rows = {name: torch.cat([head.tensors[name], loud]) for name in ("embed_tokens.weight", "lm_head.weight")}
    padded = models.save(changed(head, rows, vocab_size=258, draft_vocab_size=258), tmp_path)
    run = run_engine(folders["target"], padded, options={"strict": not flags}, speculative=speculative, **flags)
    assert_same_drafts(run, shared_run("some", "graph_eagle3"))


def test_one_ranks_shard_of_a_padded_vocabulary_keeps_its_width(folders, tmp_path):
    """As stock's DSpark asks for logits under batch-sharded sampling. The second rank has ids 160 to 319."""
    head, states = models.partial_head(), torch.randn(3, 64)
    rows = {
        name: torch.cat([head.tensors[name], torch.ones(2, 64)]) for name in ("embed_tokens.weight", "lm_head.weight")
    }
    padded = models.save(changed(head, rows, vocab_size=258, draft_vocab_size=258), tmp_path)

    def ungathered(worker):
        model = worker.get_draft_model()
        return model.logits_processor(model.lm_head, states, skip_gather=True).tolist()

    with engine(folders["target"], padded, tensor_parallel_size=2, enforce_eager=True, compilation_config=None) as llm:
        logits = torch.cat([torch.tensor(shard) for shard in llm.collective_rpc(ungathered)], 1)
    assert logits.shape[1] == 2 * 160 and logits[:, 256:].isneginf().all()
    torch.testing.assert_close(logits[:, :256], states @ head.tensors["lm_head.weight"].T)


def test_a_refusal_names_the_way_through(folders, tmp_path, log):
    head = models.save(changed(HEAD, eagle_config={AUX: [1, 2, 6]}), tmp_path)
    with pytest.raises(
        ValueError, match=r'(?s)ignores the auxiliary layers.* to \[2, 3, 7\].*"check_checkpoint": false'
    ):
        configure(folders["target"], head)
    configure(folders["target"], head, speculative=WAIVED)
    assert re.search("WARNING.*FAULT.*ignores the auxiliary layers", log.text)


def test_only_weights_that_will_load_are_judged(folders, tmp_path, log):
    def start(head, **arguments):
        log.clear()
        configure(folders["target"], models.save(head, tmp_path), **arguments)
        return log.text

    assert "[1, 2, 3] of the target's 8: not the default [2, 4, 5]" in start(changed(HEAD, **{AUX: [1, 2, 3]}))
    assert 'sets "norm_output" to true' in start(changed(HEAD, eagle_config={"norm_output": True}))
    unmapped = changed(HEAD, without=["d2t"])
    with pytest.raises(ValueError, match="no d2t"):
        start(unmapped)
    assert "are not checked" in start(unmapped, load_format="dummy")
    assert '"num_speculative_tokens" to 5' in start(changed(DFLASH, block_size=6), method="graph_dflash")
    with pytest.raises(ValueError, match=r"hidden size 128, but .* has 64\. Use a head that was trained for"):
        start(random_head(hidden_size=128), load_format="dummy")


def test_a_count_past_its_limit(folders, tmp_path, log):
    head = models.save(changed(HEAD, num_labels=100_001), tmp_path)
    with pytest.raises(ValueError, match=r'(?s)the limit is 100000.*"check_checkpoint": false'):
        configure(folders["target"], head)
    configure(folders["target"], head, speculative=WAIVED)
    assert re.search("FAULT.*the limit is 100000", log.text)


class TestAHubThatFails:
    """The head has a norm that only its weights tell of."""

    @pytest.fixture(autouse=True)
    def head(self, hub):
        folder = hub.folder("main")
        models.save(changed(HEAD, ones({"input_norm": 192})), folder)
        (folder / "model.safetensors").rename(folder / "head.safetensors")  # so that only the Hub's list names it

    def fail(self, monkeypatch, matches):
        answer = Handler.do_GET

        def do_GET(request):
            return request.reply(403, {}) if matches(request) else answer(request)

        monkeypatch.setattr(Handler, "do_GET", do_GET)

    def test_ranges_and_then_its_list_of_files(self, folders, monkeypatch):
        for matches in (lambda request: request.headers["Range"], lambda request: "/tree/" in request.path):
            self.fail(monkeypatch, matches)
            assert configure(folders["target"], NAME).draft_model_config.hf_config.norm_before_fc

    def test_the_weights_altogether(self, folders, monkeypatch, log):
        self.fail(monkeypatch, lambda request: request.path.endswith(".safetensors"))
        with pytest.raises(ValueError, match=r'(?s)weights could not be read.*"check_checkpoint": false'):
            configure(folders["target"], NAME)
        configure(folders["target"], NAME, speculative=WAIVED)
        assert re.search("FAULT.*weights could not be read", log.text)


@pytest.mark.parametrize("family", ["eagle3", "eagle", "mtp", "draft_model"])
def test_every_wrong_method_is_refused(folders, tmp_path, family):
    only_mtp = changed(families.mimo().target, without=["model.layers.", "embed_tokens", "lm_head"])
    heads = {"eagle3": HEAD, "eagle": EAGLE1, "mtp": only_mtp, "draft_model": TARGET}
    head = models.save(heads.pop(family), tmp_path)
    for method in heads:
        with pytest.raises(ValueError, match=f'wrong_method: .* Set "method" to "graph_{family}"'):
            configure(folders["target"], head, f"graph_{method}")


@pytest.mark.parametrize("family", [families.qwen3_5, families.mimo, families.ernie])
def test_an_unquantized_mtp_head_in_a_quantized_checkpoint(mxfp8_on_the_host, tmp_path, family):
    whole = family().target
    stored, plain = quantized(changed(whole, without=["mtp", "lm_head"]))
    stored.config["quantization_config"]["config_groups"]["all"]["targets"] = ["Linear"]
    head = {name: tensor for name, tensor in whole.tensors.items() if "mtp" in name or "lm_head" in name}
    with pytest.raises(ValueError, match='Add these to "ignore"') as refusal:
        configure(models.save(changed(stored, head), tmp_path), None, "graph_mtp")

    listed = json.loads(re.search(r"config.json: (\[.*\])\.", str(refusal.value))[1])
    cured = changed(stored, head, quantization_config=stored.config["quantization_config"] | {"ignore": listed})
    run = run_strictly(models.save(cured, tmp_path / "cured"), None, "graph_mtp")
    assert_same_drafts(run, run_strictly(models.save(changed(plain, head), tmp_path / "plain"), None, "graph_mtp"))


def test_a_head_inside_the_target_takes_its_revision(hub, monkeypatch):
    for revision in ("main", "v1", "v2"):
        models.save(changed(families.mimo().target, release=revision), hub.folder(revision))

    def release(head, **speculative):
        return configure(NAME, head, "graph_mtp", speculative, revision="v1").draft_model_config.hf_config.release

    assert (release(None), release(NAME), release(None, revision="v2")) == ("v1", "v1", "v2")
    for revision in ("main", "v1"):
        huggingface_hub.snapshot_download(NAME, revision=revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (release(None), release(NAME)) == ("v1", "v1")


@pytest.mark.parametrize("is_offline", [False, True])
def test_weights_in_a_download_dir(folders, hub, tmp_path, log, monkeypatch, is_offline):
    models.save(HEAD, hub.folder("main"))
    models.save(changed(HEAD, without=["d2t"]), hub.folder("unmapped"))
    for revision in ("main", "unmapped"):  # as an earlier start left them
        huggingface_hub.hf_hub_download(NAME, "config.json", revision=revision)
        huggingface_hub.hf_hub_download(NAME, "model.safetensors", revision=revision, cache_dir=tmp_path / "weights")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    hub.sent.clear()
    configure(folders["target"], NAME, download_dir=str(tmp_path / "weights"))
    assert "mapped by d2t" in log.text and "FAULT" not in log.text
    assert len(hub.sent.get("model.safetensors", [])) <= 1  # vLLM asks for the header, to learn the dtype
    with pytest.raises(ValueError, match="no d2t"):
        configure(folders["target"], NAME, speculative={"revision": "unmapped"}, download_dir=str(tmp_path / "weights"))
