"""Block drafts inside vllm-ascend's real engine, and through torchair."""

import random
from collections import Counter

import pytest
import torch

from graph_proposer.capture.torchair_backend import TorchairBackend
from graph_proposer.families.dflash.maths import DFlash, DFlashWeights
from graph_proposer.families.dflash.round import BlockRound
from graph_proposer.families.dspark.maths import DSpark, DSparkWeights
from graph_proposer.round.attention.ascend import BsndReader
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.operators.ascend import AscendOperators
from graph_proposer.round.operators.portable import Dense
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import LayerWeights
from tests.ascend.support import models
from tests.ascend.support.compilers import runnable
from tests.ascend.support.engine import VOCAB, K, run_engines, workload
from tests.ascend.support.ge import ge_graphs as ge_graphs, shape_of, until_the_device
from tests.ascend.support.lowering import launches as launches, parts, refusals
from tests.ascend.support.no_device import DEVICE
from tests.ascend.support.rigs import BLOCK_SIZE, interleaved, needs_stand_in, unfused
from tests.ascend.support.runs import NUM_DEVICES, rows
from tests.ascend.support.setups import WHERE
from tests.support import matrix
from tests.support.block_rig import block_simulation
from tests.support.blocks import BlockReference, random_block

# The target's output layer chooses among four tokens, so DSpark, which borrows it, has some drafts accepted. DFlash has
# its own over the whole vocabulary, in which a small fault changes a draft.
LENGTH = 2 * BLOCK_SIZE + 12
SHAPE = models.SHAPE | {"max_position_embeddings": LENGTH}
DRAFTS = {
    "dflash": random_block("dflash", **SHAPE, own=["lm_head"]),
    "dspark": random_block("dspark", **SHAPE, is_causal=True, causal=True),
}
DRAFTS["dspark"].tensors["markov_head.markov_w2.weight"][4:] = 0
TIE = 24 * torch.finfo(torch.float16).eps
RANKS = min(2, NUM_DEVICES)


def crowded():
    """The usual requests, and more that outgrow a cache of four blocks. Two share blocks, and one meets the limit."""
    rng = random.Random(1)
    shared = rng.choices(range(VOCAB), k=2 * BLOCK_SIZE + 2)
    growing = [(rng.choices(range(VOCAB), k=BLOCK_SIZE - 8), 9) for _ in range(2)]
    return [*growing, *workload(), (shared, 2), ([*shared, 9], LENGTH - len(shared) - 1)]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("engines"), models.target()
    common = {"model": models.save(target._replace(config=target.config | SHAPE), folder / "target")}
    common["worker_extension_cls"] = "tests.ascend.support.block_recorder.BlockRecorder"
    common |= {"requests": crowded(), "max_model_len": LENGTH, "max_num_batched_tokens": 192}
    common |= {"num_gpu_blocks_override": 5, "scheduler_reserve_full_isl": False}
    jobs, options = {}, {"strict": True, "audit": 10**6}  # with an audit stock has graphs too, and none is ever due
    for method, draft in DRAFTS.items():
        head = {"method": f"graph_{method}", "model": models.save(draft, folder / method), "num_speculative_tokens": K}
        jobs[method] = common | {"speculative_config": head | {"speculator_options": options}}
        jobs[method]["tensor_parallel_size"] = RANKS
    few = [(prompt[:20], 7) for prompt, _ in workload()]
    jobs["dflash, one rank"] = jobs["dflash"] | {"tensor_parallel_size": 1, "requests": few, "then": "held_to_stock"}
    return run_engines(jobs, folder)


def test_a_sound_round_agrees_with_stock_on_real_steps(engine):
    run = engine("dflash, one rank")
    assert sum(run["then"]["graph_proposer_stock_rounds_total"].values()) >= 2
    assert "differs from stock's" not in run["log"]


@pytest.mark.parametrize("method", DRAFTS)
def test_the_workload_reaches_rejections_chunks_cache_hits_preemption_and_the_limit(engine, method):
    run = engine(method)
    report = run["ranks"][0]
    assert len(run["ranks"]) == RANKS and {"chunked_prefill", "mixed_batch"} <= report["fallbacks"]
    rejected = {row["rejected"] for step in report["steps"] if step["steady"] for row in step["rows"]}
    assert K in rejected and (method == "dflash" or len(rejected) > 1)
    starts = [[row["context"] for row in rows(run) if row["request"] == name] for name in run["texts"]]
    assert any(each != sorted(each) for each in starts), "no preemption"
    assert any(each[0] > 0 for each in starts), "no prefix hit"
    assert any(row["drafts"] and LENGTH - K <= row["context"] + len(row["states"]) < LENGTH for row in rows(run))


@pytest.mark.parametrize("method", DRAFTS)
def test_drafts_match_the_reference_and_stock(engine, method):
    run, states, checked = engine(method), {}, Counter()
    report, reference = run["ranks"][0], BlockReference(DRAFTS[method].to(torch.float16), models.target(), K)
    assert (report["backend"], report["buckets"], report["operators"]) == ("acl", [1, 4], "FusedOperators")
    assert [row["drafts"] for row in rows(run, -1)] == [row["drafts"] for row in rows(run)]
    for row in rows(run):  # by prefix, because the target does not run again what the prefix cache holds
        text = run["texts"][row["request"]]
        states |= {tuple(text[: p + 1]): x for p, x in enumerate(row["states"], row["context"]) if p < len(text)}
    for row in rows(run):
        text, end = run["texts"][row["request"]], row["context"] + len(row["states"])
        if row["drafts"] and end < len(text):  # async scheduling runs a step past a request's end
            history = torch.stack([states[tuple(text[: p + 1])] for p in range(end)])
            scores = reference.scores(history, text[: end + 1], row["drafts"][:-1])
            best, second = scores.topk(2).values.T
            assert (best - scores[range(K), row["drafts"]]).max() <= TIE
            if (best - second).min() > TIE and end + K < LENGTH:  # past the limit stock cuts the block short
                assert row["drafts"] == row["stock"]
                checked[tuple(row["drafts"])] += 1
    assert checked.total() >= 12 and len(checked) > 3


@needs_stand_in
@pytest.mark.parametrize("method", [*DRAFTS, "dflash, one rank"])
def test_a_round_is_one_replay_and_fewer_launches_than_stocks(engine, method):
    """The recorder also runs each of our proposals under forbid_host_sync."""
    steady = [step for step in engine(method)["ranks"][0]["steps"] if step["steady"]]
    assert len(steady) >= 5
    for ours, stock in ((step["costs"], step["stock_costs"]) for step in steady):
        assert ours.keys() == {"replays", "task updates", "eager cache writes", "eager launches", "launches"}
        assert (ours["replays"], stock["replays"], stock["metadata builds"]) == (1, 1, 1)
        assert ours["launches"] < stock["launches"]
    ours, stock = max(step["costs"]["launches"] for step in steady), min(x["stock_costs"]["launches"] for x in steady)
    print(f"{method}: {ours} launches, and stock {stock}")


@pytest.mark.parametrize("method", DRAFTS)
def test_the_target_builds_its_metadata_from_the_hosts_lengths_which_are_exact(engine, method):
    for step in engine(method)["ranks"][0]["steps"]:
        assert not step["target_waited"] and step["lengths"][0] == step["lengths"][1]


def full_size_round(method, k, operators, reader=BsndReader, device=DEVICE):
    """Two of the five layers of the drafts for Qwen3-8B. The weights are never written, so they take no memory."""
    hidden, mlp, vocab, dim, where = 4096, 12_288, 151_936, 128, WHERE | {"device": device}

    def dense(rows, columns):
        return Dense(torch.empty(rows, columns, **where))

    ones, table = torch.ones(hidden, **where), VocabShard(dense(vocab, hidden), 0, vocab)
    blocks = [
        LayerWeights(
            qkv_proj=dense(48 * dim, hidden),
            o_proj=dense(hidden, 32 * dim),
            gate_up_proj=dense(2 * mlp, hidden),
            down_proj=dense(hidden, mlp),
            **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], ones),
            **dict.fromkeys(["q_norm", "k_norm"], torch.ones(dim, **where)),
        )
        for _ in range(2)
    ]
    common = {"layers": blocks, "embed_tokens": table, "lm_head": table, "norm": ones, "hidden_norm": ones, "eps": 1e-6}
    common |= {"fc": dense(hidden, 5 * hidden), "states_width": 5 * hidden, "cos_sin": torch.empty(4096, dim, **where)}
    common |= {"num_heads": 32, "mask_token_id": 151_669, "causal": [False, True]}
    if method == "dflash":
        head = DFlash(DFlashWeights(**common, mask_embedding=ones, attention_value_scale=0.5), operators)
    else:
        markov = {"markov_w1": dense(vocab, 256).weight, "markov_w2": dense(vocab, 256)}
        head = DSpark(DSparkWeights(**common, **markov, sample_from_anchor=True), operators)
    readers = [reader(*interleaved(333, BLOCK_SIZE, 8, dim, **where)) for _ in blocks]
    return BlockRound(head, readers, k=k, max_num_reqs=8, max_blocks=32)


# In BSND a call takes 256 heads, which is 8 rows of the block.
@pytest.mark.parametrize(("method", "k", "calls"), [("dflash", 15, 4), ("dspark", 7, 2)])
def test_the_round_is_one_static_ge_graph_that_reads_the_cache_in_place(method, k, calls, ge_graphs, tmp_path):
    dispatcher = Dispatcher(full_size_round(method, k, AscendOperators()))
    with until_the_device():
        dummy_run(dispatcher, TorchairBackend("ge", tmp_path), [4], show_progress=False)

    (graph,) = ge_graphs
    ops, inputs = Counter(op.type for op in graph.op), [op for op in graph.op if op.type == "Data"]
    assert all(size > 0 for op in inputs for size in shape_of(op)) and not ops["Shape"] and not ops["TensorMove"]
    pages = {f"{op.name}:0" for op in inputs if shape_of(op)[:1] == [2 * 333 - 1]}
    assert len(pages) == 4
    assert [op.type for op in graph.op if pages & set(op.input)] == ["FusedInferAttentionScore"] * calls
    (saved,) = tmp_path.rglob("compiled_module")
    assert b".contiguous()" not in saved.read_bytes()


@pytest.mark.parametrize(("method", "mode"), [("dflash", "ge"), ("dspark", "npugraph_ex")])
def test_the_compiled_round_matches_the_reference(method, mode, tmp_path):
    config = {"num_hidden_layers": 1, "head_dim": 64, "max_position_embeddings": BLOCK_SIZE + 32}
    rig = {"device": DEVICE, "dtype": torch.float16, "block_size": BLOCK_SIZE, "allocate": interleaved}
    simulation = block_simulation(method, 2, runnable(mode, tmp_path), [3], config=config, **unfused(), **rig)
    with torch.compiler.set_stance("fail_on_recompile"):
        matrix.block_boundaries(simulation)
    assert simulation.rig.dispatcher.counts.of("replays")["3"] >= 4


@needs_stand_in
def test_huaweis_compiler_lowers_the_rounds_kernels(launches):
    full_size_round("dflash", 15, **parts()).run_eagerly([100] * 8)
    assert refusals(launches) == {(name, None) for name in ("unpack", "rotate", "attend", "offer")}
