"""Block drafts for the tiny target, and what holds an engine's drafts to their reference."""

from unittest.mock import patch

import torch

from tests.engine import harness, models
from tests.engine.harness import K
from tests.support.blocks import BlockReference, random_block

TARGET, STRICT = models.target(), {"strict": True}
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 20, "use_sliding_window": True}
REDUCED = {"draft_vocab_size": 150, "own": ("embed_tokens", "lm_head")}
# A name starts with the method.
DRAFTS = {
    "dflash": random_block("dflash", is_causal=False),
    "dflash, speculators": random_block(
        "dflash", **REDUCED, **SLIDING, dflash_config={"causal": True}, attention_bias=True, is_neox_style=False
    ),
    "dflash, mask file": random_block(
        "dflash", **SLIDING, dflash_config={"causal": False, "attention_value_scale": 0.6, "sample_from_anchor": True}
    ),
    "dspark": random_block("dspark", architectures=["DSparkDraftModel"], logit_scale=0.5),
    "dspark, speculators": random_block("dspark", **REDUCED, sample_from_anchor=False),
}


def poison_the_cache_and_steer_acceptance(worker):
    """A random draft is never accepted. So once its drafts are recorded, the target verifies others: the first 0 to k
    are the tokens that it will choose, as the last token decides."""
    runner = worker.model_runner
    for layer in runner.kv_caches:
        layer.fill_(torch.nan)
    following = (TARGET.tensors["model.embed_tokens.weight"] @ TARGET.tensors["lm_head.weight"].T).argmax(1)
    sample_tokens = runner.sample_tokens

    @torch.inference_mode()
    def steered(*args):
        output = sample_tokens(*args)
        token = last = runner.req_states.last_sampled_tokens[:, 0].clamp(0, models.VOCAB - 1)
        for step in range(K):
            token = following[token]
            runner.req_states.draft_tokens[:, step] = token ^ (last % (K + 1) == step)
        return output

    runner.sample_tokens = steered


def assert_drafts_as(run, draft, target=TARGET, mask_embedding=None, tie=0.0):
    with patch.object(harness, "Reference", lambda _: BlockReference(draft, target, K, mask_embedding)):
        run.assert_matches_reference(None, tie)
