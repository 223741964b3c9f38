"""The tail on Ascend: appending to it, attending to it and merging it with the context are one launch."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv, next_power_of_2

from graph_proposer.kernels.npu import tail
from graph_proposer.round.attention.reader import Attended, softmax_scale
from graph_proposer.round.attention.tail import TailShape

# How many float32 numbers a tile has: of heads by dimensions, and of those by rows. Twice as many overflow a core.
TILE_QUERY_ELEMENTS = 4096
TILE_PRODUCTS = 8192


class FusedTail(NamedTuple):
    """Call `attend` after each `extended`: its launch also stores the newest rows, for the next step."""

    shape: TailShape
    cores: int
    # Each is keys and values [num_reqs, rows, kv_heads, dim].
    fresh: tuple[Tensor, ...]
    earlier: tuple[Tensor, ...]  # with `shape.room` rows, the first `num_earlier` of them written
    newest: tuple[Tensor, ...]
    num_earlier: int = 0
    num_newest: int = 0

    @staticmethod
    def of_fresh(keys: Tensor, values: Tensor, shape: TailShape, cores: int) -> "FusedTail":
        fresh = keys.contiguous(), values.contiguous()
        earlier = tuple(x.new_empty(len(x), max(1, shape.room), *x.shape[2:]) for x in fresh)
        return FusedTail(shape, cores, fresh, earlier, newest=fresh)

    def extended(self, keys: Tensor, values: Tensor) -> "FusedTail":
        num_earlier = self.num_earlier + self.num_newest
        if num_earlier + keys.shape[1] > self.shape.room:
            raise ValueError(f"The tail has room for {self.shape.room} drafted positions.")
        newest = keys.contiguous(), values.contiguous()
        return self._replace(newest=newest, num_earlier=num_earlier, num_newest=keys.shape[1])

    def attend(self, query: Tensor, context: Attended, causal_drafts: bool = False) -> Tensor:
        num_reqs, query_len, heads, dim = query.shape
        _, fresh_len, kv_heads, _ = self.fresh[0].shape
        out = query.new_empty(query.shape)
        lse = context.lse.flatten(0, 1)
        group = heads // kv_heads
        tile_dim = next_power_of_2(dim)
        tile_group = min(next_power_of_2(group), TILE_QUERY_ELEMENTS // tile_dim)
        tile_kv = min(next_power_of_2(kv_heads), TILE_QUERY_ELEMENTS // (tile_group * tile_dim))
        num_items = num_reqs * query_len * cdiv(kv_heads, tile_kv)

        def tile_rows(most: int) -> int:
            return int(min(next_power_of_2(max(1, most)), TILE_PRODUCTS // (tile_kv * tile_group * tile_dim)))

        tail.attend[(min(self.cores, num_items),)](
            query.contiguous(), out, context.out.contiguous(), lse, self.shape.context_lens,
            *self.fresh, self.shape.num_visible, *self.earlier, *self.newest,
            num_items, query_len, fresh_len, self.num_earlier, self.num_newest, self.shape.room,
            *lse.stride(), softmax_scale(dim),
            KV_HEADS=kv_heads, GROUP=group, DIM=dim,
            CAUSAL=query_len > 1 and not self.num_newest, CAUSAL_NEWEST=causal_drafts,
            TILE_FRESH=tile_rows(fresh_len), TILE_NEWEST=tile_rows(self.num_newest),
            TILE_EARLIER=tile_rows(self.shape.room - max(1, self.num_newest)),
            TILE_KV=tile_kv, TILE_GROUP=tile_group, TILE_DIM=tile_dim,
        )  # fmt: skip
        return out
