"""With a strong draft, a long k gains on edits and only costs on chat. `tune` must not buy the mix with the chat."""

import json
import sys

import pytest

from tests.engine.tuning import run_tune, scored_as
from tests.support.examples import EXAMPLE

pytestmark = [pytest.mark.slow, pytest.mark.soak]

VERIFIED_DRAFT = 0.01  # what each costs, if a step costs 1
HEAD_STEP = 0.06
MAX_TOKENS = 64
BATCH = 12


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(EXAMPLE), *sys.path])
        import acceptance

        return acceptance


@pytest.fixture(scope="module")
def picked(example):
    """The k and the options that tune picks for chat, edits and templated requests."""
    target, draft = example.LARGER_TARGET, example.TARGET
    flags = (
        f"--revision {example.REVISIONS[target]} --head-revision {example.REVISIONS[draft]} --dtype float32 "
        f"--max-model-len 1024 --max-num-seqs {BATCH} --batch {BATCH} --num-prompts {BATCH} --max-tokens {MAX_TOKENS} "
        "--temperature 0 --turns 1 --no-rivals --json -sc.speculator_options.backend eager"
    )
    with scored_as(VERIFIED_DRAFT, HEAD_STEP):
        report = run_tune(target, draft, "--prompts", EXAMPLE / "mixed_prompts.jsonl", *flags.split())
    config = json.loads(report)["speculative_config"]
    print(config)
    return config["num_speculative_tokens"], config["speculator_options"]


def score_on_other_chat(example, method, k, options=None):
    """Tokens for a unit of cost, from the rounds of a real engine."""
    from vllm import SamplingParams

    def rounds():  # engines in one process share their metrics
        return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:spec_decode_num_drafts")

    llm = example.start_engine(method, BATCH, options, k)
    prompts = [example.as_text(llm.get_tokenizer(), prompt) for prompt in example.PROMPTS[::2]]
    before = rounds()
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=MAX_TOKENS), use_tqdm=False)
    length = sum(len(output.outputs[0].token_ids) - 1 for output in outputs) / (rounds() - before)
    llm.llm_engine.engine_core.shutdown()
    score = length / (1 + VERIFIED_DRAFT * k + HEAD_STEP * (options or {}).get("head_steps", k))
    print(f"{method} at k = {k}: {length:.3f} tokens a round, and a score of {score:.3f}")
    return score


@pytest.fixture(scope="module")
def ours(example, picked):
    return score_on_other_chat(example, "graph_draft_model", *picked)


@pytest.mark.parametrize("k", [4, 5, 6, 7, 8])
def test_the_pick_for_the_mix_loses_at_most_5_percent_on_chat(example, ours, k):
    assert ours >= 0.95 * score_on_other_chat(example, "draft_model", k)
