"""Runs one workload through a real vLLM engine, and checks the drafts that it recorded."""

import random
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tests.engine.models import VOCAB
from tests.support.reference import Reference

K, MAX_MODEL_LEN = 3, 96


def workload():
    """Two waves of (prompt, max_tokens). The second shares whole blocks with the first."""
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(VOCAB), k=length)

    long = text(70)
    first = [(text(1), 9), (text(K + 1), 14), (text(14), 12), (long, 8), (text(MAX_MODEL_LEN - 7), 7), (text(31), 6)]
    return first, [(long[:48] + text(9), 6), (long[:33], 6), (text(2), 8)]


class Run(NamedTuple):
    texts: dict  # request id -> prompt and answer
    ranks: list  # each rank's Recorder.recording()
    cached_tokens: int

    @property
    def report(self):
        return self.ranks[0]

    def drafts(self, rank=0):
        """The text so far -> the drafts that followed it."""
        proposals = [proposal for proposal in self.ranks[rank]["proposals"] if proposal.drafts]
        texts = [tuple(self._text(p)[: p.start + len(p.states) + 1]) for p in proposals]
        if self.report["method"] != "draft_model":
            return {text: p.drafts for text, p in zip(texts, proposals, strict=True)}
        # Past the length limit stock overwrites its last cache slot. Such a draft is never verified.
        return {text: p.drafts[: MAX_MODEL_LEN + 1 - len(text)] for text, p in zip(texts, proposals, strict=True)}

    def accepted_counts(self):
        """Of the rounds whose drafts all fell within the text."""
        counts = []
        for proposal in self.report["proposals"]:
            actual = self._text(proposal)[proposal.start + len(proposal.states) + 1 :][:K]
            if len(actual) == len(proposal.drafts) == K:
                counts.append(next((i for i in range(K) if actual[i] != proposal.drafts[i]), K))
        return counts

    def assert_matches_reference(self, head, tie=0.0):
        reference, states, checked = Reference(head), {}, 0
        for proposal in self.report["proposals"]:
            text, end = self._text(proposal), proposal.start + len(proposal.states)
            # By prefix, because the target does not run again what the prefix cache holds.
            states |= {tuple(text[: p + 1]): x for p, x in enumerate(proposal.states, proposal.start)}
            if proposal.drafts and end < len(text):  # async scheduling runs a step past a request's end
                history = torch.stack([states[tuple(text[: p + 1])] for p in range(end)])
                drafts = proposal.drafts[: MAX_MODEL_LEN - end]
                scores = reference.scores(history, text[: end + 1], drafts[:-1])
                shortfall = scores.max(1).values - scores[range(len(drafts)), drafts]
                assert shortfall.max() <= tie, f"after {end} tokens: {drafts}, not {scores.argmax(1).tolist()}"
                checked += 1
        assert checked >= 15

    def _text(self, proposal):
        return self.texts[proposal.request_id.split("-")[0]]


def assert_same_drafts(run, other):
    """Wherever both drafted. Async scheduling makes a round at a request's very end a matter of batching."""
    ours, theirs = run.drafts(), other.drafts()
    shared = ours.keys() & theirs.keys()
    assert run.texts == other.texts and len(shared) >= 0.9 * len(theirs) > 0
    assert {text: ours[text] for text in shared} == {text: theirs[text] for text in shared}


@contextmanager
def engine(target, head, method="graph_eagle3", options=None, speculative=None, first_checks=False, **settings):
    from vllm import LLM

    speculative = {"method": method, "model": head, "num_speculative_tokens": K} | (speculative or {})
    if method.startswith("graph_"):
        speculative["speculator_options"] = {"backend": "replay"} | (options or {})
    defaults = {
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": 6,
        "max_num_batched_tokens": 40,
        "block_size": 16,
        "kv_cache_memory_bytes": 8 << 20,
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [1, 4]},
    }
    llm = LLM(
        target,
        speculative_config=speculative,
        worker_extension_cls="tests.engine.recorder.Recorder",
        **defaults | settings,
    )
    try:
        if not first_checks:
            llm.collective_rpc("skip_first_checks")
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def run_workload(llm, waves=None):
    """A prompt is token ids, or else whatever `generate` takes."""
    from vllm import SamplingParams

    llm.collective_rpc("start_recording")
    outputs = []
    for wave in waves or workload():
        prompts = [{"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt for prompt, _ in wave]
        settings = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in wave]
        outputs += llm.generate(prompts, settings, use_tqdm=False)
    texts = {output.request_id: [*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs}
    return Run(texts, llm.collective_rpc("recording"), sum(output.num_cached_tokens for output in outputs))


def run_engine(*args, **kwargs):
    with engine(*args, **kwargs) as llm:
        return run_workload(llm)


def assert_replayed(run):
    steady = [step for step in run.report["steps"] if step["steady"] and step["num_reqs"] <= 4]
    assert len(steady) > 5 and all((step["replays"], step["fallbacks"]) == (1, 0) for step in steady)
