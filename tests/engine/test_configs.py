"""Checkpoints as their publishers save them. Each test joins several variants, to save engines."""

import json

import pytest
import torch
from huggingface_hub import save_torch_state_dict

from tests.engine import models
from tests.engine.harness import MAX_MODEL_LEN, K, run_engine, run_workload
from tests.engine.heads import HEADS
from tests.engine.models import HIDDEN
from tests.engine.mxfp8 import mxfp8_on_the_host as mxfp8_on_the_host, quantized
from tests.engine.wiring import EMBEDDING, assert_served, run_strictly, strict_engine, with_tensors
from tests.support.heads import Checkpoint, random_head

pytestmark = pytest.mark.slow

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def save_as(checkpoint, folder, **how):
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    save_torch_state_dict(checkpoint.tensors, folder, **how)
    return str(folder)


def test_a_float16_bin_with_few_positions_under_a_bfloat16_target(folders, tmp_path):
    """The original EAGLE-3 format. vLLM extends the head's table of positions to the server's length."""
    head = random_head(torch_dtype="float16", max_position_embeddings=16).to(torch.float16)
    run = run_strictly(folders["target"], save_as(head, tmp_path, safe_serialization=False), dtype="bfloat16")
    assert (tmp_path / "pytorch_model.bin").is_file()
    extended = Checkpoint(head.config | {"max_position_embeddings": MAX_MODEL_LEN}, head.tensors)
    run.assert_matches_reference(extended.to(torch.bfloat16), tie=24 * torch.finfo(torch.bfloat16).eps)


def test_shards_of_a_narrow_head_with_llama3_rope_and_four_states(folders, tmp_path):
    layers = [1, 3, 6, 7]
    head = random_head(
        hidden_size=48,
        target_hidden_size=HIDDEN,
        head_dim=16,
        attention_bias=True,
        mlp_bias=True,
        logit_scale=0.5,
        num_aux_hidden_states=len(layers),
        eagle_aux_hidden_state_layer_ids=layers,
        rope_scaling=LLAMA3 | {"original_max_position_embeddings": 16},
        max_position_embeddings=32,
    )
    fc = torch.randn(48, len(layers) * HIDDEN, generator=torch.Generator().manual_seed(0)) / 16
    saved = save_as(with_tensors(head, {"fc.weight": fc}), tmp_path, max_shard_size=60_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    run = run_strictly(folders["target"], saved)
    assert run.report["proposals"][0].states.shape[1] == fc.shape[1]
    assert run.drafts() == run_engine(folders["target"], saved, "eagle3").drafts()


def test_yarn_that_ends_before_the_target_lowers_the_servers_limit(folders, tmp_path):
    """A YaRN table cannot be extended. Requests that end at its last position draft as stock does."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    head = models.save(random_head(rope_scaling=yarn, max_position_embeddings=64), tmp_path)
    waves = [[(list(range(50)), 14), (list(range(60, 70)), 14)]]
    with strict_engine(folders["target"], head, max_model_len=None) as llm:
        assert llm.model_config.max_model_len == 64
        run = assert_served(run_workload(llm, waves))
    with strict_engine(folders["target"], head, "eagle3", max_model_len=None) as llm:
        stock = run_workload(llm, waves)

    def within_limit(run):
        return {text: drafts[: 65 - len(text)] for text, drafts in run.drafts().items()}

    assert within_limit(run) == within_limit(stock) and max(map(len, run.drafts())) >= 63


def test_the_speculators_format(folders, tmp_path):
    """The target's states are those that the config names."""
    head = random_head(norm_before_residual=True, fc_norm=True)
    outer = {name: head.config[name] for name in ("draft_vocab_size", "fc_norm", "norm_before_residual")}
    inner = {name: x for name, x in head.config.items() if name not in outer}
    proposal = {"proposal_methods": [{"speculative_tokens": K}], "verifier": {"name_or_path": folders["target"]}}
    config = outer | {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": proposal,
        "transformer_layer_config": inner | {"hidden_act": "silu"},
        "eagle_aux_hidden_state_layer_ids": [0, 3, 6],
    }
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in head.tensors.items()}
    run = run_strictly(folders["target"], models.save(Checkpoint(config, tensors), tmp_path))
    run.assert_matches_reference(head)
    first = run.report["proposals"][0]
    token = run.texts[first.request_id.split("-")[0]][0]
    assert torch.equal(first.states[0, :HIDDEN], models.target().tensors[f"model.{EMBEDDING}"][token])


def test_tensors_are_used_as_the_loader_left_them(folders, tmp_path, monkeypatch):
    """For a rotated target, vllm-ascend's loader rotates `fc` in place and gives the head another embedding."""
    from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM

    head, load = HEADS["none"], Eagle3LlamaForCausalLM.load_weights
    corrected = {name: head.tensors[name].flip(1) for name in ("fc.weight", EMBEDDING)}

    def load_and_correct(model, weights):
        load(model, weights)
        model.model.fc.weight.data.copy_(corrected["fc.weight"])
        model.model.embed_tokens.weight.data = corrected[EMBEDDING]

    monkeypatch.setattr(Eagle3LlamaForCausalLM, "load_weights", load_and_correct)
    run_strictly(folders["target"], folders["none"]).assert_matches_reference(with_tensors(head, corrected))


def dtypes(worker):
    """Of the target's first MLP and of the draft's."""
    models = worker.model_runner.model, worker.model_runner.speculator.model
    return [model.model.layers[0].mlp.down_proj.weight.dtype for model in models]


def test_a_plain_head_borrows_from_a_quantized_target(mxfp8_on_the_host, tmp_path):
    (target, plain), head = quantized(models.target()), HEADS["some"]
    saved = models.save(target, tmp_path / "target"), models.save(models.without_shared(head), tmp_path / "head")
    with strict_engine(*saved) as llm:
        assert llm.collective_rpc(dtypes) == [[torch.float8_e4m3fn, torch.float32]]
        run = assert_served(run_workload(llm))
    run.assert_matches_reference(with_tensors(head, {"lm_head.weight": plain.tensors["lm_head.weight"]}))


@pytest.mark.parametrize("backend", ["replay", pytest.param("inductor", marks=pytest.mark.soak)])
def test_a_quantized_head_is_in_the_graph(mxfp8_on_the_host, folders, tmp_path, backend):
    head, plain = quantized(random_head(attention_bias=True))
    with strict_engine(folders["target"], models.save(head, tmp_path), options={"backend": backend}) as llm:
        assert llm.collective_rpc(dtypes) == [[torch.float32, torch.float8_e4m3fn]]
        run = assert_served(run_workload(llm))
    run.assert_matches_reference(plain)
