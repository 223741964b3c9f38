"""What graph-proposer relies on in vLLM. CI runs this file on every supported version."""

from inspect import signature

import pytest

from tests.support.patches import OF_VLLM, assert_holds

ARGUMENTS_THAT_WE_READ = {
    "input_batch", "attn_metadata", "slot_mappings", "last_hidden_states", "aux_hidden_states", "num_sampled",
    "num_rejected", "last_sampled", "next_prefill_tokens", "temperature", "seeds", "dp_sync_state", "dummy_run",
    "skip_attn_for_dummy_run", "mm_inputs", "is_profile", "num_speculative_tokens",
}  # fmt: skip


@pytest.mark.parametrize("patch", OF_VLLM, ids=lambda patch: patch.name)
def test_each_patch_has_something_to_patch(patch):
    assert_holds(patch)


def test_propose_takes_the_arguments_that_we_read_and_no_new_one():
    """A new argument would reach stock, and our round would ignore it."""
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    assert set(signature(BaseSpeculator.propose).parameters) - {"self"} == ARGUMENTS_THAT_WE_READ


def test_every_hook_that_we_override_is_one_of_stocks():
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    from graph_proposer.engine.speculator import GraphSpeculator

    hooks = {name for name in vars(GraphSpeculator) if not name.startswith("_")}
    assert "propose" in hooks and hooks <= set(dir(DraftModelSpeculator))
