"""The cuda backend and its reader. Without a GPU, Triton's interpreter runs the kernel and a stand-in the graph."""

import gc
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from weakref import ref

import pytest
import torch

from graph_proposer.capture import cuda
from graph_proposer.capture.trace import trace
from graph_proposer.kernels.lookup import triton_lookup
from graph_proposer.kernels.lookup.arguments import CLASSES, Answer, Rates, Ring, Rows, Search
from graph_proposer.round.attention.cuda import TritonReader
from graph_proposer.round.attention.reader import Context
from graph_proposer.selfcheck.lookup import check_lookup
from tests.support import matrix
from tests.support.capture_inputs import Inputs
from tests.support.cuda import DEVICE, needs_gpu, stand_in as stand_in
from tests.support.heads import random_head
from tests.support.readers import READER_CASES, assert_reads_as_gathering_does
from tests.support.rig import Rig
from tests.support.simulation import Simulation
from tests.support.specializations import specialization


@pytest.mark.parametrize(
    ("dtype", "atol"),
    # The interpreter cannot multiply bfloat16.
    [(torch.float32, 1e-5), (torch.float16, 2e-3), pytest.param(torch.bfloat16, 2e-2, marks=needs_gpu)],
)
@pytest.mark.parametrize("case", READER_CASES, ids=str)
def test_the_triton_reader(case, dtype, atol):
    assert_reads_as_gathering_does(TritonReader, dtype, device=DEVICE, atol=atol, **case)


@pytest.fixture
def compiled(monkeypatch):
    """What Triton would compile for the launches so far. None of them runs."""
    if DEVICE == "cuda":
        pytest.skip("it takes the place of Triton's interpreter")
    compiled = set()

    def note(kernel, *args, grid, warmup, **constants):
        compiled.add(specialization(kernel, args, constants))

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", note)
    return compiled


def test_the_attention_kernel_is_compiled_once_for_tables_of_any_width(compiled):
    """An eager round cuts the table where the longest context ends."""
    reader, table = TritonReader(*torch.zeros(2, 1, 16, 2, 64)), torch.zeros(3, 40, dtype=torch.int32)
    for num_reqs, width in product([1, 3], [1, 2, 16, 40]):
        context = Context(table[:num_reqs, :width], table.new_ones(num_reqs), [1] * num_reqs)
        reader.open(context)(torch.zeros(num_reqs, 1, 4, 64))
    assert len(compiled) == 1


@pytest.mark.parametrize("k", [1, 2, 16])
def test_the_self_check_compiles_lookups_kernels_for_any_k(compiled, k):
    ints = partial(torch.ones, dtype=torch.int32)
    vocab_size = 1000  # 16 divides the size of two steps, and not of three
    ring = Ring(ints(99), ints(99), ints(5), filled=1, cursor=16)
    rates = Rates(ints(2 * CLASSES, 2), ints(5, k), torch.zeros(5, k), corrects_head=True)
    search = Search(ints(5, 64), ints(5), 2, vocab_size, logits=torch.zeros(5, k, vocab_size), ring=ring, rates=rates)
    with pytest.raises(ValueError, match="differ"):  # since the kernels do not run
        check_lookup(triton_lookup, search)
    at_start_up = set(compiled)
    drafts = torch.zeros(2, k, dtype=torch.int64)
    for head in (drafts, drafts[:, :1].clone()):
        rows = Rows(torch.tensor([4, 0]), ints(2), ints(2), torch.ones(5), 9, head, drafts, ints(2))
        triton_lookup.look_up(search, rows)
    triton_lookup.remember(search, [Answer(0, 1, 0, 1, 9, 0, 16)])
    assert len(at_start_up) == 3 and compiled == at_start_up


@cache
def gpu_rig(k, dtype):
    return Rig(random_head(), k, cuda.CudaBackend(), [1, 4], reader=TritonReader, device="cuda", dtype=dtype)


@needs_gpu
@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
@pytest.mark.parametrize(("k", "dtype"), [*((k, torch.float32) for k in range(1, 6)), (3, torch.bfloat16)])
def test_parity_on_a_gpu(k, dtype, scenario):
    scenario(Simulation(gpu_rig(k, dtype), host_slack=k))


def doubling(backend):
    return backend.capture(lambda inputs, _: (inputs.x * 2,), Inputs(torch.ones(1)), [])


@pytest.mark.parametrize("scenario", [matrix.every_accepted_count, matrix.the_length_limit])
def test_the_traced_round_on_a_stand_in_graph(stand_in, scenario):
    scenario(Simulation(Rig(random_head(), 2, cuda.CudaBackend(), [1, 3], reader=TritonReader), host_slack=2))


def test_a_graph_outlives_a_dropped_one_and_a_failed_one(stand_in):
    backend = cuda.CudaBackend()
    replays = [doubling(backend), doubling(backend), doubling(cuda.CudaBackend())]
    del replays[0]
    runs = iter([1, 0])  # the first launch passes, and the capture fails
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cuda, "fuse", lambda *args: lambda: 1 / next(runs))
        doubling(backend)
    gc.collect()
    assert [replay([])[0].item() for replay in replays] == [2, 2]


def test_backends_share_a_stream_and_the_last_replay_frees_every_graph(stand_in):
    backend = cuda.CudaBackend()
    replays = [doubling(backend), doubling(cuda.CudaBackend())]
    del replays
    gc.collect()
    assert not stand_in.alive
    assert doubling(backend)([])[0].item() == 2
    first, second, after_all_were_freed = stand_in.pools
    assert len(stand_in.streams) == 1 and first is second and first is not after_all_were_freed


@pytest.mark.slow
def test_vllm_captures_every_bucket_on_the_backends_stream(request, monkeypatch):
    from vllm.distributed import parallel_state

    from graph_proposer.engine.platforms.cuda import CudaPlatform

    stand_in = request.getfixturevalue("stand_in")  # only now, since vLLM's import needs the real torch.cuda
    for name in ("_TP", "_PP", "_DP"):
        monkeypatch.setattr(parallel_state, name, SimpleNamespace(graph_capture=nullcontext))
    platform = CudaPlatform.__new__(CudaPlatform)
    platform.speculator = SimpleNamespace(device=torch.device("cuda", 0))
    for _ in range(3):
        with platform.capturing("cuda"):
            doubling(cuda.CudaBackend())
    assert len(stand_in.streams) == 1


def test_a_server_can_route_the_graphs_to_a_pool_that_sleeps(stand_in):
    @contextmanager
    def route(pool):
        assert pool is not None and not stand_in.pools
        yield "the pool that sleeps"
        assert stand_in.pools  # vLLM tags only what is allocated in here

    doubling(cuda.CudaBackend(route))
    assert stand_in.pools == ["the pool that sleeps"]


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the real graph is tested")
@pytest.mark.soak
def test_inductor_fuses_the_round_once_for_caches_of_any_length(monkeypatch):
    compiles, compile_ = [], torch._inductor.compile
    monkeypatch.setattr(torch._inductor, "compile", lambda *args: compiles.append(1) or compile_(*args))

    class FusedOnly:
        def capture(self, *args):
            run = cuda.fuse(*args)
            return lambda host_lengths: run()

    # As in vLLM's memory profile, whose cache has to be freed before the real one is made.
    def short_reader(keys, values):
        reader = TritonReader(keys[:3], values[:3])
        short_keys.append(ref(reader.keys))
        return reader

    short_keys = []
    Rig(random_head(), 1, FusedOnly(), [2], reader=short_reader)
    gc.collect()
    assert [keys() for keys in short_keys] == [None]
    matrix.every_accepted_count(Simulation(Rig(random_head(), 1, FusedOnly(), [2], reader=TritonReader)))
    assert len(compiles) == 1


def test_a_length_that_a_generated_kernel_knows_is_compiled_again():
    def signature(length):
        table = torch.ones(length)
        return cuda._signature(*trace(lambda inputs, _: (table[inputs.x],), Inputs(torch.tensor([0])), []))

    assert signature(3) == signature(3) != signature(4)
