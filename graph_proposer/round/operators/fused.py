"""Ascend's operators, with Triton kernels where torch_npu has none. An ACL graph fuses nothing by itself."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from graph_proposer.kernels.npu import gates, norms, rotary, unpack, vocabulary
from graph_proposer.round.attention.fused_sliding import FusedSlidingContext
from graph_proposer.round.attention.fused_tail import FusedTail
from graph_proposer.round.attention.reader import Context
from graph_proposer.round.attention.sliding import SlidingContext, SlidingWindow
from graph_proposer.round.attention.tail import Tail, TailShape
from graph_proposer.round.fresh import Fresh, RoundInputs
from graph_proposer.round.operators.ascend import AscendInt8Operators, AscendOperators, AscendRotary
from graph_proposer.round.operators.portable import IdRange, Normed
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.rotary import Angles, HeadNorm, Qkv, Rotary

TILE = 2048  # elements that a kernel works on at a time
# One core scans up to this many logits of a row. With more such parts a core than that, CANN's own maximum is used:
# it takes two launches more, which by then count for less than its speed.
LOGITS_IN_A_PART = 32_768
MAX_PARTS_A_CORE = 2


class FusedRotary(AscendRotary):
    """One launch looks the angles up, norms, rotates and makes all three results contiguous."""

    def __init__(self, table: Tensor, cores: int) -> None:
        super().__init__(table, interleaved=False)
        self._cores = cores

    def angles(self, positions: Tensor) -> Angles:
        return Angles(positions)

    def norm_and_rotate(self, raw: Qkv, query_at: Angles, keys_at: Angles, q_norm: HeadNorm, k_norm: HeadNorm) -> Qkv:
        out = Qkv(*(x.new_empty(x.shape) for x in raw))
        self._launch(raw, out, query_at, keys_at, q_norm, k_norm, num_queries=raw.query.shape[:2].numel())
        return out

    def without_queries(self, keys: Tensor, values: Tensor, at: Angles, norm: HeadNorm) -> tuple[Tensor, Tensor]:
        # The keys stand in for the queries, of which none is read or written.
        out = keys.new_empty(keys.shape), values.new_empty(values.shape)
        self._launch(Qkv(keys, keys, values), Qkv(out[0], *out), at, at, norm, norm, num_queries=0)
        return out

    def _launch(
        self,
        raw: Qkv,
        out: Qkv,
        query_at: Angles,
        keys_at: Angles,
        q_norm: HeadNorm,
        k_norm: HeadNorm,
        num_queries: int,
    ) -> None:
        query, keys, values = (x.flatten(0, 1) for x in raw)  # still strided views of the projection's output
        _, heads, dim = query.shape
        num_keys, kv_heads, _ = keys.shape
        table = self.table.contiguous()
        weights = (table if norm.weight is None else norm.weight for norm in (q_norm, k_norm))  # unread if absent
        rotary.rotate[(min(self._cores, num_queries + num_keys),)](
            query, keys, values, *out, query_at.positions.contiguous(), keys_at.positions.contiguous(), table, *weights,
            num_queries, num_keys, query.stride(0), keys.stride(0), values.stride(0), len(table) - 1, q_norm.eps,
            HEADS=heads, KV_HEADS=kv_heads, QUERY_HEAD_STRIDE=query.stride(1), DIM=dim, HALF=table.shape[1] // 2,
            Q_NORM=q_norm.weight is not None, K_NORM=k_norm.weight is not None,
            TILE_HEADS=min(next_power_of_2(heads), TILE // next_power_of_2(dim)), TILE_VALUES=TILE,
            TILE_HALF=next_power_of_2(table.shape[1] // 2), TILE_REST=next_power_of_2(max(1, dim - table.shape[1])),
        )  # fmt: skip


class FusedOperators(AscendOperators):
    """`cores` is the number of the device's vector cores."""

    joins_qkv = True
    scans_logits = True

    def __init__(self, cores: int) -> None:
        super().__init__()
        self._cores = cores

    def joined_norms(self, left: Normed, right: Normed, eps: float, left_rows: Tensor | None = None) -> Tensor:
        leading = right[0].shape[:-1]
        left_width, right_width = left[0].shape[-1], right[0].shape[-1]
        out = left[0].new_empty(*leading, left_width + right_width)
        rows = leading.numel()
        norms.joined_norms[self._grid(2 * rows)](
            *(x.contiguous() for x in (*left, *right)), out if left_rows is None else left_rows.contiguous(),
            out, rows, len(left[0]) - 1, eps,
            LEFT=left_width, RIGHT=right_width, LOOKS_UP=left_rows is not None, TILE=TILE,
        )  # fmt: skip
        return out

    def gated(self, x: Tensor, gate: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        by_row = gate.flatten(0, 1)  # still a strided view of the projection's output
        rows, heads, dim = by_row.shape
        tile_dim = next_power_of_2(dim)
        gates.gated[self._grid(rows)](
            x.contiguous(), by_row, out, rows, by_row.stride(0), HEADS=heads, HEAD_STRIDE=by_row.stride(1), DIM=dim,
            TILE_HEADS=min(next_power_of_2(heads), 2 * TILE // tile_dim), TILE_DIM=tile_dim,
        )  # fmt: skip
        return out

    def rotary(self, table: Tensor, interleaved: bool) -> Rotary:
        return super().rotary(table, interleaved) if interleaved else FusedRotary(table, self._cores)

    def tail(self, keys: Tensor, values: Tensor, shape: TailShape) -> Tail:
        return FusedTail.of_fresh(keys, values, shape, self._cores)

    def sliding_context(self, context: Context, window: SlidingWindow, dropped: Tensor) -> SlidingContext:
        return FusedSlidingContext(context, window, dropped, self._cores)

    def unpack(self, inputs: RoundInputs, shift: int) -> Fresh:
        num_reqs, width = inputs.token_ids.shape
        length = width + 1 - shift
        new = inputs.spans.new_empty  # int32
        tokens = inputs.next_tokens.new_empty(num_reqs, length)
        positions = new(num_reqs, length)
        states = torch.empty_like(inputs.states) if shift else inputs.states
        slots = new(num_reqs, width)
        ahead = new(width - 1, num_reqs, 1)
        num_visible, last, context_lens = new(num_reqs), new(num_reqs), new(num_reqs)
        unpack.unpack[self._grid(num_reqs * width)](
            inputs.spans, inputs.dropped, inputs.next_tokens, inputs.token_ids, inputs.slots, inputs.states,
            tokens, states, positions, slots, num_visible, last, ahead, context_lens, num_reqs,
            K=width - 1, SHIFT=shift, STATES_WIDTH=states.shape[-1], TILE=4 * TILE,
        )  # fmt: skip
        return Fresh(tokens, states, positions, slots, num_visible, last, ahead, context_lens)

    def sum(self, ranks: RankGroup, x: Tensor) -> Tensor:
        return (ranks.sum_in_place or ranks.sum)(x)

    def embed_shard(self, tokens: Tensor, table: Tensor, start: int, size: int) -> Tensor:
        out = table.new_empty(*tokens.shape, table.shape[1])
        vocabulary.embed_shard[self._grid(tokens.numel())](
            tokens.contiguous(), table, out, tokens.numel(), start, size, HIDDEN=table.shape[1], TILE=4 * TILE
        )
        return out

    def best_of_ranks(
        self, ranks: RankGroup, score: Tensor, index: Tensor, ids: IdRange, target_ids: Tensor | None
    ) -> Tensor:
        return self._best(ranks, score, index, ids._replace(size=min(ids.size, 1)), target_ids, parts=1)

    def best_of_logits(self, ranks: RankGroup, logits: Tensor, ids: IdRange, target_ids: Tensor | None) -> Tensor:
        parts = cdiv(ids.total, ranks.size * LOGITS_IN_A_PART)  # the same on every rank, though their shares differ
        if len(logits) * parts > MAX_PARTS_A_CORE * self._cores:
            return super().best_of_logits(ranks, logits, ids, target_ids)
        return self._best(ranks, logits[:, 0], None, ids, target_ids, parts)

    def _best(
        self,
        ranks: RankGroup,
        scores: Tensor,  # [num_reqs, at least ids.size]
        index: Tensor | None,  # [num_reqs, 1], which is added to the best score's column
        ids: IdRange,
        target_ids: Tensor | None,
        parts: int,
    ) -> Tensor:
        rows = len(scores)
        tokens = scores.new_empty(rows, 1, dtype=torch.int64)
        offers = scores.new_empty(rows, parts, ranks.size, 2, dtype=torch.float32)  # float32 holds ids up to 2 ** 24
        indices, table = (tokens if x is None else x for x in (index, target_ids))  # unread if absent
        maps = target_ids is not None
        vocabulary.offer[self._grid(rows * parts)](
            scores, indices, table, offers, tokens,
            rows * parts, parts, ids.size, scores.stride(0), int(index is not None), ids.start, ids.total - 1,
            ranks.rank, RANKS=ranks.size, MAPS=maps, TILE=4 * TILE, TILE_OFFERS=next_power_of_2(2 * ranks.size),
        )  # fmt: skip
        if parts * ranks.size > 1:
            vocabulary.best_offer[self._grid(rows)](
                self.sum(ranks, offers), table, tokens, rows, parts * ranks.size, ids.total - 1, MAPS=maps
            )
        return tokens

    def _grid(self, items: int) -> tuple[int]:
        return (min(self._cores, items),)


class FusedInt8Operators(FusedOperators, AscendInt8Operators):
    joins_qkv = False  # a joined matrix would be a second int8 copy of the same weights
