"""Finds the longest match of each pattern. It is an operator of torch's, so that a CPU can have its own way.

A device compares every position, since picking out the few that matter would wait for it.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_ELEMENTS = 1 << 22  # how many tokens a device compares at once, which bounds the temporary tensors


def compare_all(
    texts: Tensor,  # [rows, width] int32
    marks: Tensor | None,  # [rows, width]: a match may end only where this is the pattern's `wanted`
    rows: Tensor,  # [patterns]: the text that each is looked for in
    sizes: Tensor,  # [patterns]: a match ends before this position
    wanted: Tensor,  # [patterns]
    patterns: Tensor,  # [patterns, depth] int32
    cursor: int,  # among equals the last match before this position wins, or else the last of all
) -> Tensor:
    """Returns [patterns, 2] int64: the match's length and its end, or two zeros."""
    width, depth = texts.shape[1], patterns.shape[1]
    ends = torch.arange(width, dtype=torch.int32, device=texts.device)
    ranks = ends + width * (ends < cursor)
    found = []
    together = max(1, _ELEMENTS // width)
    for part in (slice(first, first + together) for first in range(0, len(rows), together)):
        padded = F.pad(texts.index_select(0, rows[part]), (depth, 0), value=-1)
        alive = ends < sizes[part, None]
        if marks is not None:
            alive &= marks.index_select(0, rows[part]) == wanted[part, None]
        matched = torch.zeros_like(alive, dtype=torch.int8)
        for column in reversed(range(depth)):
            alive &= padded[:, column : column + width] == patterns[part, column, None]
            matched += alive.view(torch.int8)
        found.append((matched.int() * (2 * width) + ranks).amax(1))
    best = torch.cat(found).long()
    length = best // (2 * width)
    return torch.stack([length, best % width * (length > 0)], 1)


best_matches = torch.library.custom_op("graph_proposer::best_matches", compare_all, mutates_args=())


@best_matches.register_kernel("cpu")
def narrow_down(
    texts: Tensor, marks: Tensor | None, rows: Tensor, sizes: Tensor, wanted: Tensor, patterns: Tensor, cursor: int
) -> Tensor:
    """Reads each text once, and then only the places that still match."""
    found = np.zeros((len(rows), 2), np.int64)
    searches = zip(rows.tolist(), sizes.tolist(), wanted.tolist(), patterns.tolist(), strict=True)
    for index, (row, size, mark, pattern) in enumerate(searches):
        text = texts.numpy()[row, :size]
        ends = np.flatnonzero(text[:-1] == pattern[-1]) + 1
        if marks is not None:
            ends = ends[marks.numpy()[row, ends] == mark]
        for back, token in enumerate(reversed(pattern), start=1):
            ends = ends[ends >= back]
            ends = ends[text[ends - back] == token]
            if not len(ends):
                break
            found[index] = back, ends[np.searchsorted(ends, cursor) - 1]
    return torch.from_numpy(found)
