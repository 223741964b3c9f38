"""What the tests of wiring have in common."""

import torch

from tests.engine.harness import engine, run_workload

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
SHAPE = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 96, "initializer_range": 0.2,
}  # fmt: skip


def strict_engine(*args, options=None, **kwargs):
    """One bucket that every batch fits, and an error in place of any step down."""
    return engine(*args, options={"strict": True, "buckets": [6]} | (options or {}), **kwargs)


def assert_served(run):
    for rank in run.ranks:
        steady = [step for step in rank["steps"] if step["steady"]]
        assert rank["handed_over"] is None and len(steady) > 3
        assert all((step["replays"], step["fallbacks"]) == (1, 0) for step in steady)
    return run


def run_strictly(*args, **kwargs):
    with strict_engine(*args, **kwargs) as llm:
        return assert_served(run_workload(llm))


def save_random(kind, folder, **settings):
    """A target as transformers builds and saves it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | settings))
    model.save_pretrained(folder)
    return model


def with_tensors(checkpoint, tensors):
    """A tensor of None is left out."""
    return checkpoint._replace(tensors={name: x for name, x in (checkpoint.tensors | tensors).items() if x is not None})
