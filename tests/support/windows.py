"""Simulations of drafts with sliding windows, in which every slot outside a window holds NaN."""

import torch


def poison_outside_windows(sim):
    """While a round runs, each layer has NaN in every slot before the window of the first query that it needs."""
    propose = sim.propose

    def poisoned(rig, batch, rows, wants_drafts):
        head = rig.dispatcher.round.head
        kv_heads = rig.keys.shape[2] // len(head.layers)
        is_block_draft = hasattr(head, "block_tokens")
        saved = []
        for index, layer in enumerate(head.weights.layers):
            for request, query_len, rejected in rows if layer.sliding_window else ():
                committed = request.length + rejected - query_len
                # A stepwise draft's earlier layers attend from every fresh position.
                first_query = request.length if is_block_draft or index == len(head.layers) - 1 else committed
                behind = min(committed, first_query - layer.sliding_window + 1)
                slots = torch.tensor(sim._slots(request, 0, behind), dtype=torch.int64)
                where = slots // sim.block_size, slots % sim.block_size, slice(index * kv_heads, (index + 1) * kv_heads)
                for cache in (rig.keys, rig.values):
                    saved.append((cache, where, cache[where]))
                    cache[where] = torch.nan
        drafts = propose(rig, batch, rows, wants_drafts)
        for cache, where, rows_before in saved:
            cache[where] = rows_before
        return drafts

    sim.propose = poisoned
    return sim


def slide_over_edges(sim, window, rounds=4):
    """Takes the window's start over the text's start and over a block's edge, with any number of drafts accepted."""
    k, edge = sim.k, window + sim.block_size
    requests = sim.started(1, max(1, window - 2 * k - 2), edge - 3 * k - 2, edge - k, edge + 3)
    for step in range(rounds):
        sim.step(*(request.verify(k, (step + row) % (k + 1)) for row, request in enumerate(requests)))
    sim.step(requests[3].verify(k, k), requests[2].verify(1, 0))  # a smaller batch, in another order


def note_lengths_read(reader_class, monkeypatch):
    """Returns a list that gets the length of each context that such a reader is asked to read."""
    lengths, open_context = [], reader_class.open

    def noting(reader, context):
        read = open_context(reader, context)
        return lambda query: lengths.extend(context.lengths.tolist()) or read(query)

    monkeypatch.setattr(reader_class, "open", noting)
    return lengths
