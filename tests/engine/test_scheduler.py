"""Drafts stay right whatever the scheduler does with a request, with and without async scheduling."""

import re

import pytest
import torch

from tests.engine import models
from tests.engine.harness import MAX_MODEL_LEN, K
from tests.engine.heads import HEADS
from tests.engine.live import greedy, live, text
from tests.engine.preemption import SMALL_CACHE, was_preempted
from tests.support.inside import attentions_of

pytestmark = pytest.mark.slow

HEAD, BLOCK, PATTERN = HEADS["some"], 16, "([a-f]{3}[0-9]){9}"


def constrained():
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex=PATTERN)
    return [(text(30, seed), greedy(36, ignore_eos=False, structured_outputs=grammar)) for seed in range(4)]


def scored():
    return [(text(length, length), greedy(4, prompt_logprobs=1)) for length in (K + 1, 9, 50)]


def prompt_logprobs(outputs):
    rows = (zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True) for output in outputs)
    return [logprobs[token].logprob for row in rows for token, logprobs in row]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return models.save_with_tokenizer(models.target(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def without_speculation(target):
    from vllm import LLM

    settings = {"dtype": "float32", "max_model_len": MAX_MODEL_LEN, "kv_cache_memory_bytes": 8 << 20}
    llm = LLM(target, enforce_eager=True, max_num_seqs=6, **settings)
    try:
        return [
            llm.generate([{"prompt_token_ids": p} for p, _ in wave], [s for _, s in wave], use_tqdm=False)
            for wave in (constrained(), scored())
        ]
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize("server", [True, False], ids=["async", "sync"], indirect=True, scope="class")
class TestScheduling:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(request, target, folders, without_speculation):
        settings = SMALL_CACHE | {"async_scheduling": request.param, "skip_tokenizer_init": False}
        with live(target, folders["some"], options={"strict": True}, **settings) as server:
            assert server.speculator.vllm_config.scheduler_config.async_scheduling == request.param
            yield server

    def test_a_warm_prefix_cache_drafts_as_a_cold_one(self, server):
        """A block's last draft entry depends on the token after the block, which the block's hash leaves out."""
        first = text(4 * BLOCK)
        prompts = [first[:shared] + text(5, 1) for shared in (3 * BLOCK - 1, 3 * BLOCK, 3 * BLOCK + 1)]
        waves = [[(prompt, greedy(12))] for prompt in (first, *prompts, first[: 3 * BLOCK], first)]
        warm = server.serve(*waves)
        assert warm.cached_tokens >= 5 * BLOCK
        warm.assert_matches_reference(HEAD)
        cold = {text: drafts for wave in waves[:-1] for text, drafts in server.serve(wave).drafts().items()}
        assert warm.drafts() == cold

    def test_preemption(self, server):
        run = server.serve([(text(25 + seed, seed), greedy(30)) for seed in range(5)])
        assert was_preempted(run)
        run.assert_matches_reference(HEAD)

    def test_aborts(self, server):
        """In a prefill and while decoding, with new requests taking the rows and blocks that come free."""
        from vllm.sampling_params import RequestOutputKind

        engine, prompts = server.llm.llm_engine, {f"r{n}": text(size, n) for n, size in enumerate((9, 60, 5, 7, 20, 4))}
        # The target's text does not depend on the batch, so this gives the tokens that an abort cuts off.
        whole = server.generate([(prompt, greedy(24)) for prompt in prompts.values()])
        texts = {name: prompts[name] + list(out.outputs[0].token_ids) for name, out in zip(prompts, whole, strict=True)}
        server.record()
        arrivals, aborts, finished = (
            {0: ["r0", "r1"], 1: ["r2", "r3"], 4: ["r4", "r5"]},
            {1: "r1", 4: "r0", 7: "r4"},
            {},
        )
        for step in range(100):
            if step in aborts:
                engine.abort_request([aborts[step]])
            for name in arrivals.get(step, ()):
                settings = greedy(24, output_kind=RequestOutputKind.FINAL_ONLY)
                engine.add_request(name, {"prompt_token_ids": prompts[name]}, settings)
            if engine.has_unfinished_requests():
                finished |= {out.request_id: out.outputs[0] for out in engine.step() if out.finished}
        survivors = {name: prompts[name] + list(out.token_ids) for name, out in finished.items()}
        assert survivors == {name: texts[name] for name in ("r2", "r3", "r5")}
        server.run_of(texts).assert_matches_reference(HEAD)

    def test_structured_output_that_is_preempted(self, server, without_speculation):
        run = server.serve(constrained())
        answers = [tokens[30:] for tokens in run.texts.values()]
        assert was_preempted(run) and all(re.fullmatch(PATTERN, bytes(answer).decode()) for answer in answers)
        assert answers == [list(output.outputs[0].token_ids) for output in without_speculation[0]]
        run.assert_matches_reference(HEAD)

    def test_several_samples_of_one_prompt(self, server):
        server.record()
        (output,) = server.generate([(text(2 * BLOCK + 3), greedy(8, n=3, temperature=2.0, seed=0))])
        answers = {each.index: output.prompt_token_ids + list(each.token_ids) for each in output.outputs}
        assert len(set(map(tuple, answers.values()))) == 3
        run = server.run_of({f"{index}_{output.request_id}": tokens for index, tokens in answers.items()})
        # A sample reuses the blocks that its sibling writes in the same step, and may come first in the batch.
        run.report["proposals"].sort(key=lambda proposal: proposal.start)
        run.assert_matches_reference(HEAD)

    def test_requests_that_end_at_the_length_limit(self, server):
        waves = [
            [(text(MAX_MODEL_LEN - room, room), greedy(50)), (text(3), greedy(12))] for room in (1, 2, K, K + 2, 9)
        ]
        run = server.serve(*waves)
        assert [len(tokens) for tokens in run.texts.values()] == [MAX_MODEL_LEN, 15] * len(waves)
        run.assert_matches_reference(HEAD)

    def test_prompt_logprobs_are_those_without_speculation(self, server, without_speculation):
        found = prompt_logprobs(server.generate(scored()))
        assert len(found) == 60 and found == pytest.approx(prompt_logprobs(without_speculation[1]), abs=1e-4)

    def test_a_dummy_run_after_real_requests_writes_no_real_block(self, server):
        server.generate([(text(20, seed), greedy(6)) for seed in range(4)])
        vars(server.speculator).pop("propose", None)  # the recorder takes no dummy run
        cache = attentions_of(server.speculator)[0].kv_cache
        before = cache[1:].clone()
        for num_tokens in (1, 4 * (K + 1)):
            server.llm.collective_rpc(lambda worker, n: worker.model_runner._dummy_run(n), args=(num_tokens,))
        assert before.any() and torch.equal(cache[1:], before)


def test_contexts_past_512_keys_and_up_to_the_limit(tmp_path, monkeypatch):
    longest = {"max_position_embeddings": 640}
    target, head = (each._replace(config=each.config | longest) for each in (models.target(), HEADS["none"]))
    paths = models.save(target, tmp_path / "target"), models.save(head, tmp_path / "head")
    monkeypatch.setattr("tests.engine.harness.MAX_MODEL_LEN", 640)
    with live(*paths, options={"strict": True}, max_num_batched_tokens=256) as server:
        run = server.serve([(text(507), greedy(12)), (text(632, 1), greedy(50)), (text(5), greedy(12))])
    assert [len(tokens) for tokens in run.texts.values()] == [519, 640, 17]
    run.assert_matches_reference(head)
