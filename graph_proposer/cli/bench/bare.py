"""Backends against each other on the bare round. Needs only torch."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from graph_proposer.capture.backend import create_backend
from graph_proposer.cli.bench.floor import Floor
from graph_proposer.cli.bench.random_models import random_eagle3
from graph_proposer.cli.bench.report import Case, Report
from graph_proposer.cli.bench.shapes import SHAPES, Shape
from graph_proposer.cli.bench.timing import Stopwatch, Timing
from graph_proposer.families.eagle3.maths import Eagle3, Eagle3Weights
from graph_proposer.kernels.lookup import torch_lookup
from graph_proposer.kernels.lookup.arguments import Rows, Search
from graph_proposer.round.attention.state import Progress
from graph_proposer.round.batch import Batch
from graph_proposer.round.devices import device_of, operators_for, reader_for, resolve_backend
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.operators.portable import Dense
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.stepwise import StepwiseRound
from graph_proposer.round.weights import LayerWeights

BLOCK_SIZE = 16
DISPATCHES = 200  # in the timing of the dispatcher


def _blocks(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


def _random_weights(shape: Shape, stored: torch.dtype, like: Tensor, positions: int) -> Eagle3Weights:
    tensors = random_eagle3(shape, stored)

    def joined(*names: str) -> Dense:
        return Dense(torch.cat([tensors[f"{name}.weight"] for name in names]).to(like))

    layer = LayerWeights(
        input_layernorm=like.new_ones(shape.hidden),
        qkv_proj=joined(*(f"midlayer.self_attn.{name}_proj" for name in "qkv")),
        o_proj=joined("midlayer.self_attn.o_proj"),
        post_attention_layernorm=like.new_ones(shape.hidden),
        gate_up_proj=joined("midlayer.mlp.gate_proj", "midlayer.mlp.up_proj"),
        down_proj=joined("midlayer.mlp.down_proj"),
    )
    lm_head = VocabShard(joined("lm_head"), 0, shape.draft_vocab)
    return Eagle3Weights(
        embed_tokens=lm_head,  # only a few rows of the embedding are ever read, so the output layer can stand in
        lm_head=lm_head,
        fc=joined("fc"),
        layers=[layer],
        d2t=like.new_zeros(shape.draft_vocab, dtype=torch.int64),
        cos_sin=like.new_empty(positions, shape.head_dim).uniform_(-1, 1),
        hidden_norm=like.new_ones(shape.hidden),
        norm=like.new_ones(shape.hidden),
        eps=1e-6,
        num_heads=shape.heads,
        states_width=3 * shape.hidden,
    )


def _decode_batch(shape: Shape, like: Tensor, num_reqs: int, context: int, k: int, max_blocks: int) -> Batch:
    """Every request has `context` positions in blocks of its own, and has had one draft rejected."""
    integers = partial(torch.arange, device=like.device, dtype=torch.int32)
    used = _blocks(context + k + 1)
    table = like.new_zeros(num_reqs, max_blocks, dtype=torch.int32)
    table[:, :used] = 1 + integers(num_reqs * used).view(num_reqs, used)
    positions = (context + integers(k + 1)).long().repeat(num_reqs, 1)
    starts = integers(num_reqs) * (k + 1)
    context_lens = np.full(num_reqs, context, np.int32)
    return Batch(
        states=like.new_empty(3, positions.numel(), shape.hidden).normal_().unbind(),
        token_ids=integers(positions.numel()) % shape.draft_vocab,
        positions=positions.flatten(),
        slots=(table.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE).flatten(),
        query_starts=starts,
        query_ends=starts + k + 1,
        seq_lens=torch.full_like(starts, context + k + 1),
        num_rejected=torch.ones_like(starts),
        next_tokens=torch.zeros_like(starts, dtype=torch.int64),
        block_table=table,
        progress=Progress(np.full_like(context_lens, k + 1), context_lens, context_lens, all_decode=True),
    )


def _dispatch(dispatcher: Dispatcher, batch: Batch) -> None:
    """Does all that `propose` does before the replay."""
    plan = dispatcher.plan(batch.progress)
    dispatcher.round.fill(batch, plan.bucket or len(batch.seq_lens))


def _lookup_alone(shape: Shape, device: torch.device, num_reqs: int, context: int, k: int) -> Callable[[], None]:
    tokens = torch.randint(shape.vocab, (num_reqs, context), dtype=torch.int32, device=device)
    lengths = tokens.new_full([num_reqs], context)
    search = Search(tokens, lengths, shortest=2, vocab_size=shape.vocab)
    rows = Rows(
        slots=torch.arange(num_reqs, device=device),
        num_sampled=torch.ones_like(lengths),
        num_rejected=torch.zeros_like(lengths),
        temperature=torch.ones(num_reqs, device=device),
        longest=context,
        head_drafts=tokens.new_zeros(num_reqs, k, dtype=torch.int64),
        drafts=tokens.new_zeros(num_reqs, k, dtype=torch.int64),
        replaced_at=torch.ones_like(lengths),
    )
    if not device_of(device.type).is_accelerator:
        return partial(torch_lookup.look_up, search, rows)
    from graph_proposer.kernels.lookup import triton_lookup

    return partial(triton_lookup.look_up, search, rows)


@torch.inference_mode()
def bench_bare(args: argparse.Namespace, report: Report) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device_of(device.type).reader is None:
        raise ValueError(f"On {device.type} devices the benchmark needs their vLLM plugin, so leave out --bare.")
    backends = list(dict.fromkeys(["eager", *(resolve_backend(name, device.type) for name in args.backend)]))
    shape = SHAPES[args.shape]
    like = torch.empty(0, dtype=getattr(torch, args.dtype), device=device)
    weights = _random_weights(shape, getattr(torch, args.stored), like, max(args.max_model_len))
    blocks = 1 + max(args.batch) * _blocks(max(args.context) + args.k + 1)
    cache = like.new_empty(blocks, shape.kv_heads, BLOCK_SIZE, 2 * shape.head_dim).normal_()
    cases = list(product(args.batch, args.context))
    stopwatch = Stopwatch(device, backends[-1], args.rounds)

    def start(backend: str, max_blocks: int, name: str) -> None:
        # As the baseline, eager is not quantized, unless it is the only backend.
        quantization = args.quantization if backend != "eager" or len(backends) == 1 else None
        round = StepwiseRound(
            Eagle3(weights, operators_for(backend, quantization)),
            [reader_for(backend, *cache.transpose(1, 2).chunk(2, -1))],
            k=args.k,
            max_num_reqs=max(args.batch),
            max_blocks=max_blocks,
            window=args.window,
        )
        dispatchers[name] = Dispatcher(round)
        if backend != "eager":
            dummy_run(dispatchers[name], create_backend(backend), args.batch)

    dispatchers: dict[str, Dispatcher] = {}
    contenders: dict[tuple[int, int, str], Callable[[], object]] = {}
    dispatches = {}
    for backend, max_model_len in product(backends, args.max_model_len):
        name = backend if len(args.max_model_len) == 1 else f"{backend}, max_model_len {max_model_len}"
        report.start_up_s[name] = stopwatch.seconds(partial(start, backend, _blocks(max_model_len), name))
        for num_reqs, context in cases:
            batch = _decode_batch(shape, like, num_reqs, context, args.k, _blocks(max_model_len))
            contenders[num_reqs, context, name] = partial(dispatchers[name].propose, batch)
            dispatches[num_reqs, context] = partial(_dispatch, dispatchers[name], batch)

    for num_reqs, context in cases if args.lookup else ():
        contenders[num_reqs, context, "lookup alone"] = _lookup_alone(shape, device, num_reqs, context, args.k)

    # All cases in one run, so that they compare with each other too.
    timings, bandwidth = stopwatch.take_turns(contenders)
    floor = Floor(dispatchers[name].round, backends[-1], args.quantization, args.window)
    for num_reqs, context in cases:
        of_this_case = {name: timing for (*case, name), timing in timings.items() if case == [num_reqs, context]}
        floor_ms = floor.bytes(num_reqs, context) / bandwidth
        dispatch = Timing.of([stopwatch.seconds(dispatches[num_reqs, context]) for _ in range(DISPATCHES)])
        report.cases.append(
            Case(f"batch {num_reqs}, context {context}", of_this_case, floor_ms, 1e3 * dispatch.median_ms)
        )
