"""Engines with a short head and a long lookup, and requests whose texts repeat themselves and each other."""

import pickle
import random
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from tests.engine import models
from tests.engine.harness import engine
from tests.engine.live import greedy
from tests.support.lookup_recorder import LookupRecorder, Record

K, HEAD_STEPS, SHORTEST = 7, 3, 2
_TENSORS = models.target().tensors
FOLLOWING = (_TENSORS["model.embed_tokens.weight"] @ _TENSORS["lm_head.weight"].T).argmax(1).tolist()


def answer_to(prompt, length):
    """The tiny target's next token follows from its last one alone."""
    tokens = [prompt[-1]]
    while len(tokens) <= length:
        tokens.append(FOLLOWING[tokens[-1]])
    return tokens[1:]


def request(seed, scope=None, *, prompt_length=None):
    """All answers are stretches of one chain. A prompt has stray tokens of that chain, and a true piece of it."""
    rng, chain = random.Random(seed), answer_to([1], 44)
    start = rng.randrange(16)
    prompt = rng.choices(chain, k=prompt_length or rng.randint(1, 30)) + chain[start + 9 : start + 15] + [chain[start]]
    return prompt, greedy(rng.randint(12, 28), extra_args={"history_scope": scope})


@contextmanager
def long_engine(target, draft, method="graph_eagle3", options=None, speculative=None, *, handed_over=False, **settings):
    options = {"head_steps": HEAD_STEPS, "lookup": SHORTEST, "strict": not handed_over} | (options or {})
    speculative = {"num_speculative_tokens": K} | (speculative or {})
    hand_over = patch("graph_proposer.engine.stock.architecture_of", lambda model: None)
    with (
        hand_over if handed_over else nullcontext(),
        engine(target, draft, method, options, speculative, **settings) as llm,
    ):
        yield llm


def serve(llm, *waves):
    """Each wave is a list of (prompt, settings)."""
    llm.collective_rpc(LookupRecorder.start_recording)
    outputs = []
    for wave in waves:
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in wave]
        outputs += llm.generate(prompts, [settings for _, settings in wave], use_tqdm=False)
    texts = {output.request_id: [*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs}
    return Record(pickle.loads(llm.collective_rpc(LookupRecorder.recording)[0]), texts)


def speculator_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner.speculator)[0]
