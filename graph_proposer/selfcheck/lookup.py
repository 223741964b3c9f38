"""Compares a device's lookup kernels with plain torch on the host. That also compiles them before the first request."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graph_proposer.kernels.lookup import torch_lookup
from graph_proposer.kernels.lookup.arguments import CLASSES, NO_SCOPE, Answer, Kernels, Rates, Ring, Rows, Search

FieldsT = TypeVar("FieldsT", Search, Rows)

# The sizes of the made-up requests.
SLOTS = 6
HEAD_STEPS = 2
STEPS = 4
LONGEST = 5000


def check_lookup(candidate: Kernels, like: Search) -> None:
    """Raises if the results differ on made-up requests, which have the settings and sizes of `like`."""
    search, rows, answers = _made_up(like)
    device = like.tokens.device
    found = _results(candidate, _copied_to(device, search), _copied_to(device, rows), answers)
    for name, expected in _results(torch_lookup, search, rows, answers).items():
        if not torch.allclose(found[name].cpu().double(), expected.double(), rtol=0, atol=1e-4):
            raise ValueError(f"their {name} differ from plain torch's")


def _results(kernels: Kernels, search: Search, rows: Rows, answers: list[Answer]) -> dict[str, Tensor]:
    """Runs three rounds. The second counts the verdicts on the first, and the third halves those counts."""
    results = {}
    if search.ring:
        kernels.remember(search, answers)
        results["earlier answers"] = torch.stack([search.ring.tokens, search.ring.scopes])
    for halves_counts in (False, False, True) if search.rates else (False,):
        kernels.look_up(search, rows._replace(halves_counts=halves_counts))
    results |= {"drafts": rows.drafts, "counts": rows.replaced_at}
    if search.logits is not None:
        results["stored logits"] = search.logits
    if search.rates:
        results |= {"rates": search.rates.counts, "confidences": search.rates.confidences}
    return results


def _made_up(like: Search) -> tuple[Search, Rows, list[Answer]]:
    """Returns six texts, of which the second is greedy.

    The last tokens of the first three repeat earlier ones. The fourth has only a match for the head's drafts. The last
    two repeat a part of the first, which has finished, and only one of them is in its scope.
    """
    width = like.tokens.shape[1]
    generator = torch.Generator("cpu").manual_seed(0)
    with torch.device("cpu"):
        longest = min(width, LONGEST)
        half = max(1, longest // 2)
        lengths = torch.tensor([longest, half, longest, min(longest, 9), half, half], dtype=torch.int32)
        tokens = torch.randint(like.vocab_size, (SLOTS, width), generator=generator, dtype=torch.int32)
        for text, length in zip(tokens[:3], lengths.tolist(), strict=False):
            repeated = min(like.depth, length // 3)
            text[length - repeated : length] = text[length // 3 : length // 3 + repeated].clone()
        tokens[4:] = tokens[0]
        answer = Answer(slot=0, scope=7, start=0, prompt_length=1, stop=longest, place=3, size=longest + STEPS)
        filled = answer.place + answer.size
        ring = Ring(
            tokens=torch.full([filled], -1, dtype=torch.int32),
            scopes=torch.full([filled], NO_SCOPE, dtype=torch.int32),
            scope_of_slot=torch.tensor([NO_SCOPE, 7, 7, 7, 7, 8], dtype=torch.int32),
            filled=filled,
            cursor=filled,
        )
        search = like._replace(
            tokens=tokens,
            lengths=lengths,
            barred=None if like.barred is None else (tokens % 16 == 0).to(torch.int8),
            logits=None if like.logits is None else torch.ones(SLOTS, STEPS, like.vocab_size, dtype=like.logits.dtype),
            logit_rows=None if like.logit_rows is None else torch.tensor([2, 0, -1, 1, 5, 4], dtype=torch.int32),
            ring=like.ring and ring,
            rates=like.rates and _made_up_rates(like.rates, generator),
        )
        slots = torch.tensor([2, 0, 3, 1, 4, 5])
        rows = Rows(
            slots=slots,
            num_sampled=torch.tensor([1, 3, 4, 5, 2, 1], dtype=torch.int32),
            num_rejected=torch.tensor([4, 2, 1, 0, 0, 0], dtype=torch.int32),
            temperature=torch.tensor([1.0, 0.0, 1.0, 1.0, 1.0, 1.0]),
            longest=longest,
            head_drafts=tokens[slots[:, None], torch.arange(HEAD_STEPS) % width].long(),
            drafts=torch.zeros(SLOTS, STEPS, dtype=torch.int64),
            replaced_at=torch.ones(SLOTS, dtype=torch.int32),
        )
        return search, rows, [answer]


def _made_up_rates(like: Rates, generator: torch.Generator) -> Rates:
    return like._replace(
        counts=torch.zeros(2 * CLASSES, 2, dtype=torch.int32),
        classes=torch.randint(CLASSES, (SLOTS, STEPS), generator=generator, dtype=torch.int32),
        confidences=torch.rand(SLOTS, STEPS, generator=generator, dtype=torch.float32),
    )


def _copied_to(device: torch.device, fields: FieldsT) -> FieldsT:
    copies: FieldsT = tree_map_only(Tensor, lambda x: x.to(device, copy=True), fields)
    return copies
