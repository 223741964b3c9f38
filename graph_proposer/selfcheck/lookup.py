"""Compares a device's lookup kernels with plain torch on the host. That also compiles them before the first request."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graph_proposer.kernels.lookup.torch_lookup import Rows, Search, look_up

FieldsT = TypeVar("FieldsT", Search, Rows)

# The sizes of the made-up requests.
SLOTS = 4
STEPS = 3
LONGEST = 5000


def check_lookup(candidate: Callable[[Search, Rows], None], like: Search) -> None:
    """Raises if the results differ on made-up requests, which have the settings and sizes of `like`."""
    search, rows = _made_up(like)
    found = _copied_to(like.tokens.device, search)
    found_rows = _copied_to(like.tokens.device, rows)
    candidate(found, found_rows)
    look_up(search, rows)
    pairs = {"drafts": (found_rows.drafts, rows.drafts), "counts": (found_rows.replaced_at, rows.replaced_at)}
    if found.logits is not None and search.logits is not None:
        pairs["stored logits"] = found.logits, search.logits
    for name, (theirs, expected) in pairs.items():
        if not torch.equal(theirs.cpu(), expected):
            raise ValueError(f"their {name} differ from plain torch's")


def _made_up(like: Search) -> tuple[Search, Rows]:
    """Returns three texts whose last tokens repeat earlier ones, and a fourth with no repeat. The second is greedy."""
    width = like.tokens.shape[1]
    generator = torch.Generator("cpu").manual_seed(0)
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
        return search, Rows(
            slots=torch.tensor([2, 0, 3, 1]),
            num_sampled=torch.ones(SLOTS, dtype=torch.int32),
            temperature=torch.tensor([1.0, 0.0, 1.0, 1.0]),
            longest=longest,
            drafts=torch.zeros(SLOTS, STEPS, dtype=torch.int64),
            replaced_at=torch.ones(SLOTS, dtype=torch.int32),
        )


def _copied_to(device: torch.device, fields: FieldsT) -> FieldsT:
    copies: FieldsT = tree_map_only(Tensor, lambda x: x.to(device, copy=True), fields)
    return copies
