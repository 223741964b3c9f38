"""Backends against each other on the bare round. Needs only torch."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from graph_proposer.capture.backend import create_backend, resolve_backend
from graph_proposer.cli.report import Case, Report
from graph_proposer.cli.shapes import SHAPES, Shape, random_weights
from graph_proposer.cli.timing import Floor, Stopwatch, Timing
from graph_proposer.families.eagle3.maths import Eagle3
from graph_proposer.kernels.lookup import torch_lookup
from graph_proposer.round.attention.state import Progress
from graph_proposer.round.batch import Batch
from graph_proposer.round.devices import device_of, operators_for, reader_for
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.stepwise import StepwiseRound

BLOCK_SIZE = 16


def _blocks(positions: int) -> int:
    return -(-positions // BLOCK_SIZE)


def decode_batch(shape: Shape, like: Tensor, num_reqs: int, context: int, k: int, max_blocks: int) -> Batch:
    """Every request has `context` positions in blocks of its own, and has had one draft rejected."""
    integers = partial(torch.arange, device=like.device, dtype=torch.int32)
    used = _blocks(context + k + 1)
    table = like.new_zeros(num_reqs, max_blocks, dtype=torch.int32)
    table[:, :used] = 1 + integers(num_reqs * used).view(num_reqs, used)
    positions = (context + integers(k + 1)).long().repeat(num_reqs, 1)
    starts = integers(num_reqs) * (k + 1)
    query_lens, context_lens = (np.full(num_reqs, value, np.int32) for value in (k + 1, context))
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
        progress=Progress(query_lens, context_lens, context_lens, all_decode=True),
    )


def _dispatch(dispatcher: Dispatcher, batch: Batch) -> None:
    """All that a propose does before the replay."""
    plan = dispatcher.plan(batch.progress)
    dispatcher.round.fill(batch, plan.bucket or len(batch.seq_lens))


def _lookup_alone(shape: Shape, device: torch.device, num_reqs: int, context: int, k: int) -> Callable[[], None]:
    tokens = torch.randint(shape.vocab, (num_reqs, context), dtype=torch.int32, device=device)
    search = torch_lookup.Search(tokens, tokens.new_full([num_reqs], context), None, 2, shape.vocab, False, None, None)
    slots, ones = torch.arange(num_reqs, device=device), tokens.new_ones(num_reqs)
    rows = torch_lookup.Rows(slots, ones, ones.float(), context, slots.new_zeros(num_reqs, k), ones.clone())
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
    shape, like = SHAPES[args.shape], torch.empty(0, dtype=getattr(torch, args.dtype), device=device)
    weights = random_weights(shape, getattr(torch, args.stored), like, max(args.max_model_len))
    blocks = 1 + max(args.batch) * _blocks(max(args.context) + args.k + 1)
    cache = like.new_empty(blocks, shape.kv_heads, BLOCK_SIZE, 2 * shape.head_dim).normal_()
    cases = list(product(args.batch, args.context))
    stopwatch = Stopwatch(device, backends[-1])

    def start(backend: str, max_blocks: int, name: str) -> None:
        # Eager stays the baseline that it is, unless it is all that was asked for.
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
            batch = decode_batch(shape, like, num_reqs, context, args.k, _blocks(max_model_len))
            contenders[num_reqs, context, name] = partial(dispatchers[name].propose, batch)
            dispatches[num_reqs, context] = partial(_dispatch, dispatchers[name], batch)

    for num_reqs, context in cases if args.lookup else ():
        contenders[num_reqs, context, "lookup alone"] = _lookup_alone(shape, device, num_reqs, context, args.k)

    # All cases in one run, so that they compare with each other too.
    timings, bandwidth = stopwatch.take_turns(contenders, args.rounds)
    floor = Floor(weights, args.k, backends[-1], args.quantization)
    for num_reqs, context in cases:
        report.cases.append(
            Case(
                f"batch {num_reqs}, context {context}",
                {name: timing for (*case, name), timing in timings.items() if case == [num_reqs, context]},
                floor.bytes(num_reqs * min(context, args.window or context), shape.kv_heads) / bandwidth,
                1e3 * Timing.of([stopwatch.seconds(dispatches[num_reqs, context]) for _ in range(200)]).median,
            )
        )
