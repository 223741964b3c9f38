"""What graph-proposer relies on in vLLM. CI runs this file on every supported version."""

from dataclasses import fields
from inspect import signature

import pytest

from tests.support.patches import OF_VLLM, assert_holds

pytestmark = pytest.mark.next_vllm

ARGUMENTS_THAT_WE_READ = {
    "input_batch", "attn_metadata", "slot_mappings", "last_hidden_states", "aux_hidden_states", "num_sampled",
    "num_rejected", "last_sampled", "next_prefill_tokens", "temperature", "seeds", "dp_sync_state", "dummy_run",
    "skip_attn_for_dummy_run", "mm_inputs", "is_profile", "num_speculative_tokens",
}  # fmt: skip
# The round follows each of these, has a hand-over for it, or is not affected by it.
KNOWN_SETTINGS = {
    "attention_backend", "code_revision", "custom_method", "draft_decode_context_parallel_size", "draft_enable_eplb",
    "draft_lm_head_quantization", "draft_load_config", "draft_model_config", "draft_parallel_config",
    "draft_sample_method", "draft_temperature_scale", "draft_tensor_parallel_size", "dspark_draft_topk",
    "enable_adaptive_verification", "enforce_eager", "fly_entropy_threshold", "fly_entropy_top_k", "fly_window_size",
    "index_share_for_mtp_iteration", "kv_cache_dtype", "max_model_len", "method", "model", "moe_backend",
    "num_speculative_tokens", "num_speculative_tokens_per_batch_size", "parallel_drafting", "prefill_context_kv_only",
    "prefill_skip_draft_verification", "prompt_lookup_max", "prompt_lookup_min", "quantization",
    "rejection_sample_method", "resolved_draft_num_redundant_experts", "revision", "speculator_options", "subfolder",
    "suffix_decoding_corpus_tokens", "suffix_decoding_max_cached_requests", "suffix_decoding_max_spec_factor",
    "suffix_decoding_max_tree_depth", "suffix_decoding_min_token_prob", "synthetic_acceptance_length",
    "synthetic_acceptance_rates", "target_model_config", "target_parallel_config", "tensor_parallel_size",
    "use_local_argmax_reduction", "xpress_topc",
}  # fmt: skip


@pytest.mark.parametrize("patch", OF_VLLM, ids=lambda patch: patch.name)
def test_each_patch_has_something_to_patch(patch):
    assert_holds(patch)


def test_propose_takes_the_arguments_that_we_read_and_no_new_one():
    """A new argument would reach stock, and our round would ignore it."""
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    assert set(signature(BaseSpeculator.propose).parameters) - {"self"} == ARGUMENTS_THAT_WE_READ


def test_no_speculative_setting_is_new_to_us():
    """Stock would heed a new setting, and our round would ignore it."""
    from vllm.config import SpeculativeConfig

    assert {field.name for field in fields(SpeculativeConfig)} - KNOWN_SETTINGS == set()


def test_every_hook_that_we_override_is_one_of_stocks():
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    from graph_proposer.engine.speculator import GraphSpeculator

    hooks = {name for name in vars(GraphSpeculator) if not name.startswith("_")}
    assert "propose" in hooks and hooks <= set(dir(DraftModelSpeculator))
