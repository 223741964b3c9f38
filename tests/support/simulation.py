"""Plays scheduler and target for some rigs, and holds every step's drafts and cache to the reference."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from graph_proposer.round.attention.state import Progress
from graph_proposer.round.batch import Batch
from tests.support.heads import weights_of
from tests.support.reference import Reference


@dataclass(eq=False)
class Request:
    prompt_len: int
    # A whole future, drawn in advance: the first `length` positions have been run and have survived.
    tokens: list
    states: torch.Tensor
    length: int = 0
    blocks: list = field(default_factory=list)

    def prefill(self, chunk=None):
        left = self.prompt_len - self.length
        return Row(self, min(chunk or left, left), 0)

    def verify(self, drafts, accepted):
        return Row(self, drafts + 1, drafts - accepted)


class Row(NamedTuple):
    request: Request
    query_len: int
    num_rejected: int


class Simulation:
    """The rigs share a checkpoint, k, dtype and block size.

    In float32 drafts must equal the reference's. In narrower types each must be its best up to rounding.
    `host_slack` is how far the host's lengths of decoding requests may overshoot, as under async scheduling.
    """

    def __init__(self, *rigs, seed=0, host_slack=0, rounding=None):
        self.rigs, self.rig = rigs, rigs[0]
        self.k, self.max_model_len, self.block_size = self.rig.k, self.rig.max_model_len, self.rig.block_size
        self.reference = Reference(self.rig.checkpoint)
        self.states_width = weights_of(self.rig.checkpoint).states_width
        self.random, self.host_slack = random.Random(seed), host_slack
        self.rounding = rounding or (0 if self.rig.dtype == torch.float32 else torch.finfo(self.rig.dtype).eps)
        self.num_blocks = len(self.rig.keys)
        self.free_blocks = self.random.sample(range(1, self.num_blocks), self.num_blocks - 1)
        for rig in rigs:
            rig.wipe()

    def request(self, prompt_len):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        tokens = torch.randint(self.reference.config["vocab_size"], (self.max_model_len + 1,), generator=generator)
        states = torch.randn(self.max_model_len, self.states_width, generator=generator).to(self.rig.dtype)
        return Request(prompt_len, tokens.tolist(), states)

    def started(self, *prompt_lens):
        requests = [self.request(length) for length in prompt_lens]
        self.step(*(request.prefill() for request in requests))
        return requests

    def finish(self, *requests):
        for request in requests:
            self.free_blocks += request.blocks  # reused next, with their old contents

    def step(self, *rows, wants_drafts=True):
        batch = self.advance(rows)
        results = []
        for rig in self.rigs:
            before = rig.cache()
            drafts = self.propose(rig, batch, rows, wants_drafts).tolist()
            self._check_cache(rows, batch.slots.cpu().long(), before, rig.cache())
            results.append(drafts)
        if wants_drafts:
            self._check_drafts(rows, results)
        else:
            assert all(drafts == [[-1] * self.k] * len(rows) for drafts in results)

    def propose(self, rig, batch, rows, wants_drafts):
        return rig.propose(batch, None if wants_drafts else 0)

    def advance(self, rows):
        """The batch in which the target runs these rows. Rejected positions hold NaN and token -1."""
        states, token_ids, positions, slots, tables, contexts = [], [], [], [], [], []
        all_decode = all(
            request.length >= request.prompt_len or (request.length > 0 and query_len - rejected == 1)
            for request, query_len, rejected in rows
        )
        for request, query_len, rejected in rows:
            start, end = request.length, request.length + query_len
            assert end <= self.max_model_len
            while len(request.blocks) * self.block_size < end:
                request.blocks.append(self.free_blocks.pop())
            request.length = end - rejected
            states.append(request.states[start:end].clone())
            states[-1][query_len - rejected :] = torch.nan
            token_ids += request.tokens[start : request.length] + [-1] * rejected
            positions += range(start, end)
            slots += self._slots(request, start, end)
            stale = self.random.choices(range(self.num_blocks), k=self.rig.max_blocks - len(request.blocks))
            tables.append(request.blocks + stale)
            contexts.append(start + (self.random.randint(0, self.host_slack) if start >= request.prompt_len else 0))

        def tensor(values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype, device=self.rig.device)

        query_lens = np.array([row.query_len for row in rows], np.int32)
        prompt_lens = np.array([row.request.prompt_len for row in rows], np.int32)
        width = self.reference.config["hidden_size"]
        return Batch(
            states=[part.contiguous().to(self.rig.device) for part in torch.cat(states).split(width, -1)],
            token_ids=tensor(token_ids),
            positions=tensor(positions, torch.int64),
            slots=tensor(slots, torch.int64),
            query_starts=tensor(query_lens.cumsum() - query_lens),
            query_ends=tensor(query_lens.cumsum()),
            seq_lens=tensor([row.request.length + row.num_rejected for row in rows]),
            num_rejected=tensor([row.num_rejected for row in rows]),
            next_tokens=tensor([row.request.tokens[row.request.length] for row in rows], torch.int64),
            block_table=tensor(tables),
            progress=Progress(query_lens, np.array(contexts, np.int32), prompt_lens, all_decode),
        )

    def _slots(self, request, start, end):
        return [request.blocks[p // self.block_size] * self.block_size + p % self.block_size for p in range(start, end)]

    def _text(self, request):
        return request.states[: request.length], request.tokens[: request.length + 1]

    def _check_cache(self, rows, slots, before, after):
        tolerance = 16 * self.rounding or 1e-4
        for request, _, _ in rows:
            expected = torch.stack(self.reference.keys_values(*self._text(request)), 1)
            found = after[self._slots(request, 0, request.length)]
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
        before[slots] = after[slots]
        assert torch.equal(before.nan_to_num(1e9), after.nan_to_num(1e9)), "a slot outside the batch changed"

    def _check_drafts(self, rows, results):
        tie = 24 * self.rounding
        for index, (request, query_len, rejected) in enumerate(rows):
            context = request.length + rejected - min(query_len, self.k + 1)
            edges = range(0, context - self.rig.window + 1, self.block_size) if self.rig.window else ()
            candidates = {tuple(drafts[index]) for drafts in results}
            for drafts in candidates:
                scores = self.reference.scores(*self._text(request), drafts[:-1], max(edges, default=0))
                shortfall = scores.max(1).values - scores[range(self.k), drafts]
                assert shortfall.max() <= tie, f"row {index} drafted {drafts}, not {scores.argmax(1).tolist()}"
