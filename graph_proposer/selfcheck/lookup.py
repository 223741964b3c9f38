"""Holds a device's lookup kernels to plain torch on the host. It also has them compiled before the first request."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from graph_proposer.kernels.lookup.torch_lookup import Rows, Search, look_up

SLOTS, STEPS, LONGEST = 4, 3, 5000


def check_lookup(candidate: Callable[[Search, Rows], None], like: Search) -> None:
    """On made-up requests, with the settings and sizes of `like`. Raises if the results differ."""
    search, rows = _made_up(like)
    found, found_rows = Search(*_moved(search, like.tokens.device)), Rows(*_moved(rows, like.tokens.device))
    candidate(found, found_rows)
    look_up(search, rows)
    pairs = {"drafts": (found_rows.drafts, rows.drafts), "counts": (found_rows.replaced_at, rows.replaced_at)}
    if found.logits is not None and search.logits is not None:
        pairs["stored logits"] = found.logits, search.logits
    for name, (theirs, expected) in pairs.items():
        if not torch.equal(theirs.cpu(), expected):
            raise ValueError(f"their {name} differ from plain torch's")


def _made_up(like: Search) -> tuple[Search, Rows]:
    """Three texts that end as they once went, one of them greedy, and a fourth that never repeats."""
    width, generator = like.tokens.shape[1], torch.Generator("cpu").manual_seed(0)
    with torch.device("cpu"):
        longest = min(width, LONGEST)
        lengths = torch.tensor([longest, max(1, longest // 2), longest, min(longest, 9)], dtype=torch.int32)
        tokens = torch.randint(like.vocab_size, (SLOTS, width), generator=generator, dtype=torch.int32)
        for text, length in zip(tokens[:3], lengths.tolist(), strict=False):
            repeated = min(like.depth, length // 3)
            text[length - repeated : length] = text[length // 3 : length // 3 + repeated].clone()
        search = like._replace(
            tokens=tokens,
            lengths=lengths,
            barred=None if like.barred is None else (tokens % 16 == 0).to(torch.int8),
            logits=None if like.logits is None else torch.ones(SLOTS, STEPS, like.vocab_size, dtype=like.logits.dtype),
            logit_rows=None if like.logit_rows is None else torch.tensor([2, 0, -1, 1], dtype=torch.int32),
        )
        ones, temperature = torch.ones(SLOTS, dtype=torch.int32), torch.tensor([1.0, 0.0, 1.0, 1.0])
        drafts = torch.zeros(SLOTS, STEPS, dtype=torch.int64)
        return search, Rows(torch.tensor([2, 0, 3, 1]), ones, temperature, longest, drafts, ones.clone())


def _moved(fields: Iterable[object], device: torch.device) -> list[Any]:
    return [each.to(device, copy=True) if isinstance(each, Tensor) else each for each in fields]
