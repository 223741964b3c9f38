"""A short head and a long lookup, in our round and under a hand-over."""

from collections import Counter

import pytest

from tests.engine import families, models
from tests.engine.block_drafts import DRAFTS, TARGET
from tests.engine.heads import HEADS
from tests.engine.live import greedy, text
from tests.engine.long_lookups import HEAD_STEPS, SHORTEST, K, answer_to, long_engine, request, serve, speculator_of
from tests.engine.preemption import SMALL_CACHE
from tests.engine.sampling import PROBABILISTIC
from tests.support.blocks import BlockReference
from tests.support.lookup_recorder import LookupRecorder
from tests.support.reference import Reference

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]
either_drafter = pytest.mark.parametrize("handed_over", [False, True], ids=["our round", "stock"])


@pytest.mark.next_vllm
@either_drafter
def test_drafts_follow_the_rule_whatever_the_scheduler_does(folders, handed_over):
    requests = [request(seed, ["a", "b", "a", None, 7][seed % 5]) for seed in range(30)]
    settings = {"async_scheduling": True, "max_num_seqs": 4, "max_num_batched_tokens": 32} | SMALL_CACHE
    options = {"history": "scoped"}
    with long_engine(folders["target"], folders["some"], options=options, handed_over=handed_over, **settings) as llm:
        llm.collective_rpc(LookupRecorder.shrink_the_ring)
        record = serve(llm, requests)
    assert bool(record.report["handed_over"]) == handed_over
    assert list(record.texts.values()) == [prompt + answer_to(prompt, each.max_tokens) for prompt, each in requests]
    seen = record.assert_follows_the_rule(K, SHORTEST)
    assert set(seen) == {"replaced", "appended", "from history", "long", "chunks", "resumed", "laps"}
    record.assert_head_matches(Reference(HEADS["some"]))


@pytest.mark.next_vllm
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("schedule", [None, [[1, 1, K], [2, 6, 2]]])
def test_stocks_graphs_hold_only_the_heads_steps(folders, monkeypatch, is_fused, schedule):
    """If the attention backend allows it, one graph of stock's holds all its later steps. Otherwise it holds one."""
    from graph_proposer.host.attention import SdpaBuilder

    monkeypatch.setattr(SdpaBuilder, "supports_draft_decode_metadata_update", is_fused, raising=False)
    monkeypatch.setattr(SdpaBuilder, "update_draft_decode_metadata", lambda *_: None, raising=False)
    speculative, options = {"num_speculative_tokens_per_batch_size": schedule}, {"control_rounds": False}
    with long_engine(folders["target"], folders["some"], "graph_eagle3", options, speculative, handed_over=True) as llm:
        speculator, passes, replaying = speculator_of(llm), Counter(), []
        assert speculator.supports_decode_metadata_update == is_fused
        speculator.model.register_forward_hook(lambda *_: passes.update(replaying or ["eager"]))
        for name in ("prefill", "decode"):
            for graph in getattr(speculator, f"{name}_cudagraph_manager").graphs.values():

                def replay(name=name, replay=graph.replay):
                    replaying.append(name)
                    replay()
                    replaying.clear()

                graph.replay = replay
        rounds = len(serve(llm, [(text(20), greedy(20))]).rows)
    assert rounds > 5 and passes == {"eager": 1, "prefill": rounds - 1, "decode": rounds * (HEAD_STEPS - 1)}


@pytest.mark.next_vllm
@either_drafter
@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_a_block_keeps_its_length_and_gains_the_appended_part(folders, tmp_path, name, handed_over):
    """Its rows see each other, so a block of another length would draft other tokens."""
    draft = models.save(DRAFTS[name], tmp_path)
    speculative = PROBABILISTIC if name == "dspark" else {}
    with long_engine(folders["target"], draft, f"graph_{name}", None, speculative, handed_over=handed_over) as llm:
        record = serve(llm, [request(seed, prompt_length=30) for seed in range(4)])
        stored = speculator_of(llm).draft_logits
    assert {"replaced", "appended", "long"} <= set(record.assert_follows_the_rule(K, SHORTEST))
    record.assert_head_matches(BlockReference(DRAFTS[name], TARGET, HEAD_STEPS))
    assert stored is None or stored.values.shape[1] == K


@either_drafter
@pytest.mark.parametrize(("name", "steps"), [("draft model, Qwen3", 2), ("MTP, Qwen3.5 MoE", 1)])
def test_the_head_drafts_as_stocks_does_at_a_small_k(tmp_path, name, steps, handed_over):
    pair = families.FAMILIES[name]()
    folders, requests = pair.save(tmp_path), [(text(5, seed) * 3, greedy(20)) for seed in range(3)]
    with long_engine(*folders, pair.method, speculative={"num_speculative_tokens": steps}) as llm:
        stock = serve(llm, requests)
    with long_engine(*folders, f"graph_{pair.method}", {"head_steps": steps}, handed_over=handed_over) as llm:
        record = serve(llm, requests)
    record.assert_follows_the_rule(K, SHORTEST)
    ours, theirs = record.by_text("head"), stock.by_text("head")
    shared = ours.keys() & theirs.keys()
    assert record.texts == stock.texts and len(shared) >= 15
    assert {each: ours[each] for each in shared} == {each: theirs[each] for each in shared}


def test_what_head_steps_refuses(folders, tmp_path, monkeypatch):
    from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM

    pair = folders["target"], folders["some"]
    with pytest.raises(ValueError, match="is 8, and may be at most num_speculative_tokens, 7"):
        long_engine(*pair, options={"head_steps": 8}).__enter__()
    with pytest.raises(ValueError, match="MTP head of several modules"):
        long_engine(
            *families.mimo(modules=3).save(tmp_path), "graph_mtp", None, {"num_speculative_tokens": 6}
        ).__enter__()
    monkeypatch.setattr(Qwen3DSparkForCausalLM, "sample_sequential", lambda *_: False, raising=False)
    block = models.save(DRAFTS["dspark"], tmp_path / "block")
    with pytest.raises(ValueError, match="could bias sampled text"):
        long_engine(folders["target"], block, "graph_dspark", None, PROBABILISTIC).__enter__()
