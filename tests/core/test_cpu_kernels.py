"""The C++ kernels against plain torch, at the sizes where their tiles and pieces end."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

from graph_proposer.capture.backend import create_backend
from graph_proposer.kernels.cpu.build import cpu_kernels
from graph_proposer.round.attention.cpu import CpuReader
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Attended
from graph_proposer.round.attention.tail import TailShape
from graph_proposer.round.operators.cpu import FEW_PRODUCTS, MAX_INT8_INPUTS, CpuOperators, quantize_rows
from graph_proposer.round.operators.portable import Dense, Operators
from tests.support.readers import READER_CASES, assert_reads_as_gathering_does
from tests.support.threads import two_threads as two_threads

pytestmark = pytest.mark.slow  # the first use compiles them


def dequantized(x):
    quantized, scale = quantize_rows(x)
    return quantized * scale


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 96, 97, 200])
@pytest.mark.parametrize("shape", [(1, 5), (64, 64), (130, 37), (333, 192)], ids=str)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.int8])
def test_linear_and_its_maximum(stored, shape, rows):
    weight, bias, x = torch.randn(shape), torch.randn(shape[0]), torch.randn(rows, shape[1])
    if stored == torch.bfloat16:
        weight = weight.bfloat16().float()
    operators = CpuOperators(int8=stored == torch.int8)
    expected = F.linear(*map(dequantized, (x, weight))) if stored == torch.int8 else F.linear(x, weight)

    linear = operators.linear(Dense(weight, bias))
    assert linear.is_narrow == (stored == torch.bfloat16)
    assert (linear.panels.dtype == torch.int8) == (stored == torch.int8)
    torch.testing.assert_close(linear(x), expected + bias, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(operators.linear(Dense(weight)).max(x), tuple(expected.max(-1)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize("int8", [False, True])
def test_threads_share_any_number_of_panels(threads, int8):
    torch.set_num_threads(threads)
    panel, x = cpu_kernels().layout()[0], torch.randn(9, 5)
    for panels in range(1, 4 * threads + 6):
        weight = torch.randn(panels * panel - 1, 5)
        linear = CpuOperators(int8=int8).linear(Dense(weight))
        for rows in (x[:1], x):
            expected = F.linear(*map(dequantized, (rows, weight))) if int8 else F.linear(rows, weight)
            torch.testing.assert_close(linear(rows), expected)
            torch.testing.assert_close(linear.max(rows), tuple(expected.max(-1)))


def test_a_compiled_graph_calls_the_kernels_directly_and_outlives_their_errors():
    linear, x = CpuOperators().linear(Dense(torch.randn(40, 6))), torch.randn(3, 6)
    best = CpuOperators().linear_max(Dense(torch.randn(40, 6)))
    replay = create_backend("inductor").capture(lambda inputs, _: (linear(inputs[0]), *best(inputs[0])), (x,), [])
    with torch.profiler.profile() as profile:
        expected, picks, (found, *picked) = linear(x), best(x), replay([])
    assert found.equal(expected) and all(map(torch.equal, picked, picks))
    ours = [event.name for event in profile.events() if event.name.startswith("graph_proposer::")]
    assert ours == ["graph_proposer::packed_linear", "graph_proposer::screened_max"]  # the eager calls
    assert not hasattr(ctypes.CDLL(None), "aoti_torch_empty_strided"), "torch's symbols have become global"
    shape = linear.panels.shape
    linear.panels.resize_(1, 1, 1)
    with pytest.raises(RuntimeError):
        replay([])
    linear.panels.resize_(shape)
    assert replay([])[0].equal(expected)


@pytest.mark.parametrize("heads", [4, FEW_PRODUCTS // 32])
def test_the_tail_on_both_sides_of_its_limit(heads):
    num_reqs = 3
    query, out = torch.randn(2, num_reqs, 1, heads, 32)
    keys, values = torch.randn(2, num_reqs, 4, 2, 32)
    keys[:, 3] = values[:, 3] = torch.nan
    shape, context = TailShape(*torch.full((2, num_reqs), 3), room=1), Attended(out, torch.randn(num_reqs, 1, heads))
    found, expected = (each.tail(keys, values, shape).attend(query, context) for each in (CpuOperators(), Operators()))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("rows", [1, 4, 8, 13, 97])
@pytest.mark.parametrize("shape", [(1, 5), (130, 37), (333, 513), (64, 512)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_16_bits_keeps_its_size_and_rounds_only_the_result(dtype, shape, rows):
    weight, x = torch.randn(shape).to(dtype), torch.randn(rows, shape[1]).to(dtype)
    operators, exact = CpuOperators(), F.linear(x.float(), weight.float())
    linear = operators.linear(Dense(weight))
    assert linear.panels.element_size() == 2
    torch.testing.assert_close(linear(x).float(), exact, atol=1e-4, rtol=torch.finfo(dtype).eps / 2)
    torch.testing.assert_close(operators.linear(Dense(weight)).max(x), tuple(exact.max(-1)), atol=1e-4, rtol=1e-4)


def test_int8_stays_within_a_percent_or_two():
    weight, x = torch.randn(100, 256), torch.randn(3, 256) * torch.tensor([[1e-3], [1], [1e3]])
    error = CpuOperators(int8=True).linear(Dense(weight))(x) - F.linear(x, weight)
    assert (error.norm(dim=1) / F.linear(x, weight).norm(dim=1)).max() < 0.02


def test_int8_does_not_saturate_at_its_extremes():
    x = torch.tensor([[1.0] * 64, [-1.0] * 64])
    torch.testing.assert_close(CpuOperators(int8=True).linear(Dense(x))(x), x @ x.T)


def test_int8_is_exact_at_the_widest_input():
    """Under VNNI, what the sums start from is itself past the range of int32."""
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, MAX_INT8_INPUTS)
    torch.testing.assert_close(CpuOperators(int8=True).linear(Dense(x))(x), x @ x.T)


@pytest.mark.parametrize("int8", [False, True])
def test_the_maximum_takes_the_first_of_equals_and_survives_nan(int8):
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [torch.nan, 1.0]])
    _, index = CpuOperators(int8=int8).linear(Dense(torch.ones(300, 2))).max(x)
    assert index.tolist() == [0, 0, 0]  # padding columns score 0, which would win the second row


def test_the_first_of_equals_wins_whichever_thread_meets_it():
    weight = torch.zeros(100_000, 64)
    weight[60_000:] = 1  # past the first run of columns, so in the runs of both threads
    best = CpuOperators().linear(Dense(weight)).max
    assert {int(best(torch.ones(1, 64))[1]) for _ in range(50)} == {60_000}


@pytest.mark.parametrize("slot_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_changes_its_slots_alone(dtype, slot_type):
    cache = torch.randn(5, 3, 4, 2, 8).to(dtype)  # [blocks, kv_heads, block_size, keys and values, dim]
    expected, slots = cache.clone(), torch.tensor([19, -1, 4, 9], dtype=slot_type)
    key, value = torch.randn(4, 3, 16).to(dtype).chunk(2, -1)
    reader = CpuReader(*cache.transpose(1, 2).unbind(3))
    reader.write(key, value, slots)
    GatherReader(*expected.transpose(1, 2).unbind(3)).write(key[slots > 0], value[slots > 0], slots[slots > 0])
    assert cache.equal(expected)
    with pytest.raises(RuntimeError, match="past the cache"):
        reader.write(key, value, slots + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", READER_CASES, ids=str)
def test_paged_attention(case, dtype):
    assert_reads_as_gathering_does(CpuReader, dtype, **case)


@pytest.mark.parametrize("case", [READER_CASES[0], READER_CASES[-1]], ids=str)
def test_paged_attention_with_contexts_cut_among_threads(case):
    torch.set_num_threads(24)  # two for each KV head of each request
    assert_reads_as_gathering_does(CpuReader, torch.float32, **case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", READER_CASES, ids=str)
def test_paged_attention_over_transposed_keys(case, dtype):
    """vLLM's CPU backend keeps them so."""

    def transposing(keys, values):
        return CpuReader(torch.empty_permuted(keys.shape, (0, 2, 3, 1), dtype=dtype).copy_(keys), values)

    assert_reads_as_gathering_does(transposing, dtype, **case)
