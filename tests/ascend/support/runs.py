"""Reads what an engine's run recorded, and holds its drafts to the reference."""

import torch

from tests.ascend.support import models
from tests.ascend.support.no_device import HAS_NPU
from tests.support.reference import Reference

NUM_DEVICES = torch.npu.device_count() if HAS_NPU else 4


def rows(run, rank=0):
    return [row for step in run["ranks"][rank]["steps"] for row in step["rows"]]


def assert_drafts_match_the_reference(run, tie=None, dtype=torch.float16, least=12, head=None):
    reference, states, checked = Reference(head or models.head().to(dtype)), {}, 0
    tie = tie or 24 * torch.finfo(dtype).eps
    for row in rows(run):
        history = states.setdefault(row["request"], [])
        history[row["context"] :] = row["states"]
        text = run["texts"][row["request"]]
        if row["drafts"] and len(history) < len(text):  # async scheduling runs a step past a request's end
            scores = reference.scores(torch.stack(history), text[: len(history) + 1], row["drafts"][:-1])
            shortfall = scores.max(1).values - scores[range(len(scores)), row["drafts"]]
            assert shortfall.max() <= tie, f"after {len(history)}: {row['drafts']}, not {scores.argmax(1).tolist()}"
            checked += 1
    assert checked >= least
