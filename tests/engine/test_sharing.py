"""Whose embedding and output layer a draft uses. The reference is given the ones that it should use."""

import logging

import pytest
import torch

from tests.engine import families, models
from tests.engine.harness import run_engine, run_workload
from tests.engine.models import VOCAB
from tests.engine.wiring import (
    EMBEDDING,
    LM_HEAD,
    assert_served,
    run_strictly,
    save_random,
    strict_engine,
    with_tensors,
)
from tests.support.heads import random_head
from tests.support.inside import head_of

pytestmark = pytest.mark.slow

HEAD = random_head(draft_vocab_size=VOCAB)  # with two layers of its own, in the target's shapes
TARGET = models.target()
OF_TARGET = {EMBEDDING: TARGET.tensors[f"model.{EMBEDDING}"], LM_HEAD: TARGET.tensors[LM_HEAD]}


def borrowed(worker):
    """Whether the round reads its embedding, and its output layer, in the target's memory."""
    weights = head_of(worker.model_runner.speculator).weights
    addresses = {parameter.data_ptr() for parameter in worker.model_runner.model.parameters()}
    return [shard.layer.weight.data_ptr() in addresses for shard in (weights.embed_tokens, weights.lm_head)]


@pytest.fixture
def lines(monkeypatch):
    """Of the log. They come from a filter, because vLLM resets the handlers as it starts."""
    seen = []
    monkeypatch.setattr(logging.getLogger("vllm.graph_proposer"), "filters", [lambda x: seen.append(x.getMessage())])
    return seen


@pytest.fixture
def run_sharing(lines):
    def run(target, head, embedding, lm_head, **settings):
        """`embedding` and `lm_head` name the target's layer that the draft must borrow, or are None."""
        with strict_engine(str(target), head, **settings) as llm:
            assert llm.collective_rpc(borrowed) == [[embedding is not None, lm_head is not None]]
            origins = [f"the target's {name}" if name else "its own" for name in (embedding, lm_head)]
            assert "embed_tokens is {}, and its lm_head is {}.".format(*origins) in "".join(lines)
            return assert_served(run_workload(llm))

    return run


@pytest.mark.parametrize(("embedding", "lm_head"), [("absent", "own"), ("own", "equal"), ("equal", "absent")])
def test_a_head_keeps_what_differs_and_borrows_the_rest(run_sharing, folders, tmp_path, lines, embedding, lm_head):
    shared = {name: kind for name, kind in ((EMBEDDING, embedding), (LM_HEAD, lm_head)) if kind != "own"}
    saved = with_tensors(HEAD, {name: OF_TARGET[name] if kind == "equal" else None for name, kind in shared.items()})
    layers = "model.embed_tokens" if EMBEDDING in shared else None, "lm_head" if LM_HEAD in shared else None
    run = run_sharing(folders["target"], models.save(saved, tmp_path), *layers)
    run.assert_matches_reference(with_tensors(HEAD, {name: OF_TARGET[name] for name in shared}))
    assert "Aux layers: [2, 4, 5] of the target's 8: the default." in "".join(lines)


@pytest.mark.parametrize(
    ("kind", "settings", "embedding", "lm_head"),
    [
        ("llama", {"tie_word_embeddings": True}, "model.embed_tokens", "lm_head"),
        ("gpt_neox", {}, "model.embed_in", "lm_head"),
        ("cohere", {}, "model.embed_tokens", "model.embed_tokens"),
    ],
    ids=["tied", "other names", "no lm_head"],
)
def test_the_targets_layers_are_found(run_sharing, tmp_path, kind, settings, embedding, lm_head):
    target = save_random(kind, tmp_path / "target", **settings)
    # vLLM's Cohere offers no auxiliary states.
    head = random_head(draft_vocab_size=VOCAB, eagle_config={"use_aux_hidden_state": kind != "cohere"})
    run = run_sharing(tmp_path / "target", models.save(models.without_shared(head), tmp_path), embedding, lm_head)
    layers = {EMBEDDING: target.get_input_embeddings(), LM_HEAD: target.get_output_embeddings()}
    run.assert_matches_reference(with_tensors(head, {name: layer.weight.data for name, layer in layers.items()}))


def test_a_target_with_two_possible_output_layers_is_refused(tmp_path, monkeypatch):
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
    from vllm.model_executor.models.commandr import CohereForCausalLM

    def with_two_outputs(model, *, vllm_config, prefix=""):
        build(model, vllm_config=vllm_config, prefix=prefix)
        model.outputs = torch.nn.ModuleList(ParallelLMHead(VOCAB, models.HIDDEN) for _ in range(2))

    build = CohereForCausalLM.__init__
    monkeypatch.setattr(CohereForCausalLM, "__init__", with_two_outputs)
    save_random("cohere", tmp_path / "target")
    head = models.without_shared(random_head(draft_vocab_size=VOCAB, eagle_config={"use_aux_hidden_state": False}))
    with pytest.raises(ValueError, match="no layer of CohereForCausalLM is clearly the one to borrow"):
        run_strictly(str(tmp_path / "target"), models.save(head, tmp_path))
    cleanup_dist_env_and_memory()  # an engine that fails to start leaves its process group


def test_ranks_that_decide_otherwise_draft_alike(folders, tmp_path):
    """Each rank compares its own shard, and these equal the target's on the first rank alone."""
    head = with_tensors(
        HEAD, {name: torch.cat([x[: VOCAB // 2], HEAD.tensors[name][VOCAB // 2 :]]) for name, x in OF_TARGET.items()}
    )
    with strict_engine(folders["target"], models.save(head, tmp_path), tensor_parallel_size=2) as llm:
        assert llm.collective_rpc(borrowed) == [[True, True], [False, False]]
        run = assert_served(run_workload(llm))
    assert run.drafts(0) == run.drafts(1)
    run.assert_matches_reference(head)


@pytest.mark.parametrize("own", ["different", "absent"])
def test_mtp_takes_both_layers_from_its_target(run_sharing, tmp_path, lines, own):
    """Whatever its checkpoint holds, where an EAGLE head would keep what differs."""
    whole = families.glm4_moe().target
    copies = {"model.layers.2.embed_tokens.weight": EMBEDDING, "model.layers.2.shared_head.head.weight": LM_HEAD}
    head = whole._replace(tensors={name: x for name, x in whole.tensors.items() if ".layers.2." in name})
    head = with_tensors(head, {name: HEAD.tensors[x] if own == "different" else None for name, x in copies.items()})
    target, head = models.save(whole, tmp_path / "target"), models.save(head, tmp_path / "head")
    run = run_sharing(target, head, "model.embed_tokens", "lm_head", method="graph_mtp")
    assert run.drafts() == run_engine(target, None, "mtp").drafts()
    assert "Sharing: embed_tokens is the target's; lm_head is the target's." in "".join(lines)
