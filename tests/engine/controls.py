"""Watches a worker's control rounds, and plants a fault for them to catch."""

from collections import Counter
from statistics import mean

import torch

from tests.engine import faults, models
from tests.engine.harness import K
from tests.engine.models import HIDDEN
from tests.support.blocks import random_block
from tests.support.heads import Checkpoint

SHORT_WINDOW = {"sliding_window": 7, "use_sliding_window": True, "layer_types": ["sliding_attention"]}  # a hand-over


def windowed_head():
    config, tensors = models.partial_head()
    return Checkpoint(config | SHORT_WINDOW, tensors)


def windowed_block():
    """A DFlash draft whose first row attends to itself, and copies its token's embedding out. So one draft is right."""
    settings = {"causal": True, "sample_from_anchor": True}
    config, tensors = random_block("dflash", num_hidden_layers=1, dflash_config=settings, **SHORT_WINDOW)
    by_head = torch.eye(HIDDEN).view(2, 32, HIDDEN).repeat_interleave(2, 0).flatten(0, 1)  # two queries to a KV head
    projections = {"q": by_head, "k": torch.eye(HIDDEN), "v": torch.eye(HIDDEN), "o": 10 * by_head.T}
    tensors = {name: torch.ones_like(tensor) if "norm" in name else tensor for name, tensor in tensors.items()}
    tensors["layers.0.self_attn.q_norm.weight"] *= 2
    return Checkpoint(
        config, tensors | {f"layers.0.self_attn.{name}_proj.weight": x for name, x in projections.items()}
    )


def freeze_lengths(worker, data_parallel_rank=None):
    from graph_proposer.engine.stock_graphs import graph_managers

    speculator = worker.model_runner.speculator
    if speculator and data_parallel_rank in (None, worker.parallel_config.data_parallel_rank):
        for manager in graph_managers(speculator):
            faults.freeze_stocks_length(worker, manager)


def record(worker):
    if worker.model_runner.speculator:  # only the last pipeline stage has one
        worker.start_recording()


def report(worker):
    speculator = worker.model_runner.speculator
    return speculator and worker.recording() | {"counts": dict(speculator.proposer.counts.values)}


def counted(rank, name):
    """One counter of a rank's report, by its label."""
    return +Counter({series[1]: count for series, count in rank["counts"].items() if series[0] == name})


def acceptance(*ranks):
    """The mean of the accepted drafts, as the speculators were told of them."""
    proposals = [proposal for rank in ranks for proposal in rank["proposals"] if proposal.start]
    return mean(K - each.num_rejected for each in proposals if len(each.states) + each.num_rejected == K + 1)
