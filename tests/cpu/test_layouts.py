"""Our readers against caches that vLLM's own source has written, also for instructions that this CPU lacks."""

import pytest
import torch

from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Context
from tests.cpu.vllm_writers import SOURCE, build_writer

pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="an installed CPU build of vLLM comes without its source")

KV_HEADS, BLOCKS = 2, 16


@pytest.mark.parametrize(("block_size", "dim"), [(32, 32), (128, 96)])
@pytest.mark.parametrize("isa", ["vec", "amx"])
def test_we_read_and_write_what_vllm_writes(isa, block_size, dim, tmp_path):
    from graph_proposer.engine.platforms.cpu_cache import reader_for_isa

    torch.manual_seed(0)
    lengths = torch.tensor([0, 1, block_size + 1, 3 * block_size - 7], dtype=torch.int32)
    table = (torch.randperm(BLOCKS - 1)[:12] + 1).view(4, 3).int()
    all_slots = (table[:, :, None] * block_size + torch.arange(block_size)).flatten(1)
    slots = torch.cat([row[:length] for row, length in zip(all_slots, lengths, strict=True)])
    key, value = torch.randn(2, len(slots), KV_HEADS, dim).bfloat16()

    def empty_cache():
        return torch.full((BLOCKS, KV_HEADS, block_size, 2 * dim), torch.nan, dtype=torch.bfloat16)

    vllms, ours, portables = empty_cache(), empty_cache(), empty_cache()
    build_writer(isa, dim, tmp_path)(key, value, vllms, slots)
    reader_for_isa(isa, ours).write(key, value, slots)
    reader_for_isa(isa, portables).portable().write(key, value, slots)
    torch.testing.assert_close([ours, portables], [vllms, vllms], rtol=0, atol=0, equal_nan=True)

    plain = GatherReader(*empty_cache().transpose(1, 2).chunk(2, -1))
    plain.write(key, value, slots)
    reader = reader_for_isa(isa, vllms)
    last_but_one = reader.row(*divmod(int(slots[-2]), block_size))
    torch.testing.assert_close(last_but_one, (key[-2], value[-2]), rtol=0, atol=0)
    query = torch.randn(len(lengths), 2, 8, dim).bfloat16()
    for first_visible in (None, lengths[:, None] - torch.tensor([45, 9], dtype=torch.int32)):
        context = Context(table, lengths, lengths.tolist(), first_visible=first_visible)
        expected = plain.open(context)(query)
        for each in (reader, reader.portable()):
            torch.testing.assert_close(each.open(context)(query), expected, atol=1e-5, rtol=1e-5)


def test_other_layouts_have_no_reader():
    from graph_proposer.engine.platforms.cpu_cache import reader_for_isa

    assert reader_for_isa("neon", torch.zeros(2, KV_HEADS, 32, 64)) is None
