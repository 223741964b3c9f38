"""Holds a context reader to the portable one, which the parity matrix holds to the reference."""

import torch

from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Context

# `order` is how [blocks, block_size, kv_heads] lie in memory: vLLM's HNC, NHC and head-major layouts.
READER_CASES = [
    {"order": (0, 2, 1), "block_size": 16, "heads": 6, "dim": 64, "query_len": 1},
    {"order": (0, 1, 2), "block_size": 128, "heads": 2, "dim": 80, "query_len": 1},
    {"order": (2, 0, 1), "block_size": 24, "heads": 16, "dim": 8, "query_len": 3},
    {"order": (0, 2, 1), "block_size": 16, "heads": 6, "dim": 32, "query_len": 4, "window": 150},
]


def assert_reads_as_gathering_does(
    reader, dtype, order, block_size, heads, dim, query_len, window=None, device="cpu", atol=1e-5
):
    torch.manual_seed(0)
    lengths = torch.tensor([0, 1, block_size, block_size + 1, 2 * block_size - 1, 515], dtype=torch.int32)
    width = 515 // block_size + 2
    table = (torch.randperm(len(lengths) * width) + 1).view(-1, width).int()
    shape = table.numel() + 1, block_size, 2, 2 * dim
    cache = torch.empty_permuted(shape, (*order, 3), dtype=dtype, device=device).fill_(torch.nan)
    for blocks, length in zip(table, lengths, strict=True):
        positions = torch.arange(max(0, length - (window or length)), length)
        cache[blocks[positions // block_size], positions % block_size] = torch.randn(len(positions), 2, 2 * dim).to(
            cache
        )

    context = Context(table.to(device), lengths.to(device), lengths.tolist())
    if window:  # the starts are far enough apart to lie in different pieces of a kernel's loop
        starts = lengths[:, None] - window + 13 * torch.arange(query_len, dtype=torch.int32)
        context = context._replace(first_visible=starts.to(device))
    query = (2 * torch.randn(len(lengths), query_len, heads, dim)).to(cache)
    found, expected = (kind(*cache.chunk(2, -1)).open(context)(query) for kind in (reader, GatherReader))
    torch.testing.assert_close(found, expected, atol=atol, rtol=1e-5)
