"""Hand-overs, brought about by real flags and real checkpoints."""

import pytest

from graph_proposer.families.eagle3.maths import Eagle3
from graph_proposer.round import devices
from graph_proposer.round.operators.portable import Operators
from tests.engine.handovers import CHECKPOINTS, FLAGS
from tests.engine.harness import K, engine, run_engine
from tests.engine.heads import HEADS
from tests.engine.live import live
from tests.support import matrix
from tests.support.inside import attentions_of, dispatcher_of, state_of
from tests.support.rig import Rig
from tests.support.simulation import Simulation

pytestmark = pytest.mark.slow


def label(reason):
    return reason and reason.label


def reason_for(folders, flags, speculative):
    from vllm import EngineArgs

    from graph_proposer.engine.handover import reason_in_settings

    speculative = {"method": "graph_eagle3", "model": folders["none"], "num_speculative_tokens": K} | speculative
    arguments = EngineArgs(folders["target"], skip_tokenizer_init=True, speculative_config=speculative, **flags)
    config = arguments.create_engine_config()
    assert "draft.*" in config.model_config.sleep_preserve_parameter_names
    return label(reason_in_settings(config))


@pytest.mark.parametrize(("reason", "flags", "speculative"), FLAGS, ids=[str(row[0]) for row in FLAGS])
def test_flags(folders, reason, flags, speculative):
    assert reason_for(folders, flags, speculative) == reason


def test_a_variable(folders, monkeypatch):
    from vllm import envs

    envs.disable_envs_cache()
    monkeypatch.setenv("VLLM_USE_NCCL_SYMM_MEM", "1")
    assert reason_for(folders, {}, {}) == "NCCL symmetric memory"


def test_a_device_with_no_row_gets_our_round_only_by_naming_a_backend(folders, monkeypatch):
    monkeypatch.delitem(devices.DEVICES, "cpu")
    assert reason_for(folders, {}, {}) == "this kind of device"
    assert reason_for(folders, {}, {"speculator_options": {"backend": "eager"}}) is None


def test_strict_stops_for_a_flag_before_any_weights_load(folders, monkeypatch):
    loads = []
    monkeypatch.setattr("vllm.model_executor.model_loader.BaseModelLoader.load_model", lambda *_, **__: loads.append(1))
    with pytest.raises(ValueError, match=r"does not serve LoRA, and speculator_options\.strict is set"):
        run_engine(folders["target"], folders["none"], options={"strict": True}, enable_lora=True)
    assert not loads


@pytest.mark.parametrize("reason", CHECKPOINTS)
def test_checkpoints(reason, tmp_path):
    pair = CHECKPOINTS[reason]()
    with live(*pair.save(tmp_path), f"graph_{pair.method}", enforce_eager=True, compilation_config=None) as server:
        assert server.state() == ("stock", reason, "not_run", []) and server.serve().drafts()


class TestALoadedDraft:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(folders):
        with engine(folders["target"], folders["none"]) as llm:
            yield llm

    @pytest.fixture
    def runner(self, llm):
        return llm.collective_rpc(lambda worker: worker.model_runner)[0]

    @pytest.mark.parametrize("layer", [{"scale": 0.1}, {"attn_type": "encoder_only"}])
    def test_layers_that_the_host_cannot_run(self, runner, monkeypatch, layer):
        """So they are only built, by vLLM's own constructors."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.attention import Attention

        from graph_proposer.engine.handover import reason_in_draft

        draft, config = state_of(runner.speculator).heads.module, runner.vllm_config
        assert reason_in_draft(draft.model, draft.layers, config) is None
        monkeypatch.setattr(config.compilation_config, "static_forward_context", {})
        with set_current_vllm_config(config):
            built = Attention(**{"num_heads": 4, "head_size": 32, "scale": 32**-0.5, "prefix": "0.attn"} | layer)
        monkeypatch.setitem(draft.layers[0].self_attn._modules, "attn", built)
        assert label(reason_in_draft(draft.model, draft.layers, config)) == "this kind of attention"

    def test_borrowed_layers(self, runner, monkeypatch):
        """Nothing is copied. And layers can be called whole: the path of quantized heads, which the host lacks."""
        speculator = runner.speculator
        round, draft = dispatcher_of(speculator).round, state_of(speculator).heads.module
        weights, attention = round.head.weights, draft.layers[0].self_attn
        assert weights.layers[0].qkv_proj.weight.data_ptr() == attention.qkv_proj.weight.data_ptr()
        assert weights.embed_tokens.layer.weight.data_ptr() == draft.model.model.embed_tokens.weight.data_ptr()
        assert round.readers[0].keys.data_ptr() == attention.attn.kv_cache.data_ptr()

        monkeypatch.setattr(speculator.platform, "is_matrix", lambda layer: False)
        operators = Operators()
        weights = draft.architecture.borrow(draft.view(operators.derived))
        assert weights.calls_layers_whole
        matrix.chunked_prefill_beside_decodes(Simulation(Rig(HEADS["none"], 3, head=Eagle3(weights, operators))))

    def test_dummy_runs_write_nothing(self, llm, runner):
        cache = attentions_of(runner.speculator)[0].kv_cache
        llm.generate({"prompt_token_ids": [1] * 20}, use_tqdm=False)  # leaves stale block tables
        before = cache[1:].clone()
        runner._dummy_run(40, skip_attn=True, is_profile=True)
        runner._dummy_run(8, uniform_decode=True)
        assert before.any() and cache[1:].equal(before)
