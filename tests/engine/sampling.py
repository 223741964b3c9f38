"""Runs requests that sample, and tests their texts against the target's distribution."""

import torch

from tests.engine.harness import engine

PROBABILISTIC = {"draft_sample_method": "probabilistic"}
TEMPERATURE, BINS = 1.6, 8
CHI_SQUARE_LIMIT = 24.3  # exceeded once in a thousand, with seven degrees of freedom


def generate(llm, *settings):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [7, 11, each["seed"] % 256]} for each in settings]
    outputs = llm.generate(prompts, [SamplingParams(ignore_eos=True, **each) for each in settings], use_tqdm=False)
    return [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]


MIXED = [
    {"seed": 1, "temperature": 1.5, "max_tokens": 9},
    {"seed": 2, "temperature": 0, "max_tokens": 12},
    {"seed": 3, "temperature": 2.0, "top_p": 0.8, "max_tokens": 5},
]


def sampled_run(*args, **kwargs):
    """The texts, each proposal's drafts, and the logits that were stored for verification."""
    with engine(*args, **kwargs) as llm:
        llm.collective_rpc("start_recording")
        texts = generate(llm, *MIXED)
        (report,) = llm.collective_rpc("recording")
        (stored,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.draft_logits)
        assert generate(llm, MIXED[1]) == [texts[1]], "a greedy request changed beside random ones"
        assert report["buckets"] is None or any(step["replays"] and step["num_reqs"] == 3 for step in report["steps"])
        return texts, [proposal.drafts for proposal in report["proposals"]], stored and stored.values.clone()


def chi_square(target, texts):
    """Each token's place in the target's cumulative distribution, most likely first, is uniform if it was sampled."""
    texts = torch.tensor(texts)
    with torch.no_grad():
        probabilities = (target(texts).logits[:, 3:-1] / TEMPERATURE).softmax(-1)  # the first token is never drafted
    own = probabilities.gather(2, texts[:, 4:, None])
    jitter = torch.rand(own.shape[:2], generator=torch.Generator().manual_seed(0))
    places = (probabilities * (probabilities > own)).sum(2) + jitter * own[..., 0]
    expected = places.numel() / BINS
    return ((places.histc(BINS, 0, 1) - expected) ** 2 / expected).sum()
