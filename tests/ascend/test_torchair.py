"""The real torchair and npugraph_ex on the round. Without a device they go as far as the first call to CANN."""

from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters

from graph_proposer.capture.torchair_backend import TorchairBackend
from graph_proposer.round.attention.ascend import AscendGatherReader
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.operators.ascend import AscendInt8Operators
from tests.ascend.support.compilers import runnable
from tests.ascend.support.ge import ReachedDevice, ge_graphs as ge_graphs, shape_of, until_the_device
from tests.ascend.support.no_device import HAS_NPU
from tests.ascend.support.rigs import ascend_rig, small_head, unfused
from tests.ascend.support.setups import SETUPS, family_dispatcher, full_size_dispatcher
from tests.support import matrix
from tests.support.simulation import Simulation


def plain_rig(*args, **overrides):
    return ascend_rig(*args, **unfused() | overrides)


@pytest.fixture(scope="module", autouse=True)
def _torchair_before_npugraph_ex():
    TorchairBackend("ge")


@pytest.mark.parametrize(("name", "k"), [("Qwen3-32B", 1), *((name, setup.k) for name, setup in SETUPS.items())])
def test_the_round_is_one_static_ge_graph_that_reads_the_cache_in_place(name, k, ge_graphs, tmp_path):
    dispatcher, (keys, _) = full_size_dispatcher(SETUPS[name], k)
    with until_the_device():
        dummy_run(dispatcher, TorchairBackend("ge", tmp_path), [4], show_progress=False)

    (graph,) = ge_graphs
    ops, inputs = Counter(op.type for op in graph.op), [op for op in graph.op if op.type == "Data"]
    assert (ops["FusedInferAttentionScore"], ops["SwiGlu"], ops["RotaryMul"]) == (k, k, 2 * k)
    assert all(size > 0 for op in inputs for size in shape_of(op)) and not ops["Shape"]
    # One input for keys and one for values, and nothing but attention touches either.
    pages = [2 * len(keys) - 1, keys.shape[1], keys.shape[2] * keys.shape[3]]
    caches = {f"{op.name}:0" for op in inputs if shape_of(op) == pages}
    assert len(caches) == 2
    assert [op.type for op in graph.op if caches & set(op.input)] == ["FusedInferAttentionScore"] * k
    assert not ops["TensorMove"]
    # torchair makes a strided input contiguous at every run, outside the graph.
    (saved,) = tmp_path.rglob("compiled_module")
    assert b"ge_inputs" in saved.read_bytes() and b".contiguous()" not in saved.read_bytes()


@pytest.mark.parametrize(("family", "fused_layers"), [("EAGLE-3", 1), ("EAGLE", 2), ("MTP", 1), ("draft model", 2)])
def test_every_family_is_one_static_ge_graph_that_copies_no_cache(family, fused_layers, ge_graphs, tmp_path):
    dispatcher, caches = family_dispatcher(family, k=2)
    with until_the_device():
        dummy_run(dispatcher, TorchairBackend("ge", tmp_path), [4], show_progress=False)

    (graph,) = ge_graphs
    ops, inputs = Counter(op.type for op in graph.op), [op for op in graph.op if op.type == "Data"]
    assert ops["FusedInferAttentionScore"] == 2 * fused_layers and not ops["Shape"] and not ops["TensorMove"]
    pages = {f"{op.name}:0" for op in inputs if shape_of(op)[:1] == [2 * len(caches[0][0]) - 1]}
    assert len(pages) == 2 * len(caches)
    # A sliding window gathers its blocks.
    assert {op.type for op in graph.op if pages & set(op.input)} <= {
        "FusedInferAttentionScore",
        "Index",
        "IndexByTensor",
    }
    (saved,) = tmp_path.rglob("compiled_module")
    assert b".contiguous()" not in saved.read_bytes()


@pytest.mark.parametrize(
    ("setting", "node"),
    [({"reader": AscendGatherReader}, "SoftmaxV2"), ({"operators": AscendInt8Operators()}, "WeightQuantBatchMatmulV2")],
    ids=["gather", "int8"],
)
def test_ge_converts_the_other_readers_and_operators(setting, node, ge_graphs, tmp_path):
    with until_the_device():
        plain_rig(small_head(), 1, TorchairBackend("ge", tmp_path), [2], **setting)
    (graph,) = ge_graphs
    assert sum(op.type == node for op in graph.op) >= 2


def test_a_second_start_loads_the_graph_from_disk_and_another_shape_does_not(ge_graphs, tmp_path):
    def compiles(head):
        torch._dynamo.reset()
        before = counters["stats"]["unique_graphs"]
        with until_the_device():
            plain_rig(head, 1, TorchairBackend("ge", tmp_path), [2])
        return counters["stats"]["unique_graphs"] - before

    # The last has the same operators as the first, on a longer rotary table.
    heads = small_head(), small_head(seed=1), small_head(max_position_embeddings=161)
    assert [compiles(head) for head in heads] == [1, 0, 1]
    assert [op.type for op in ge_graphs[0].op] == [op.type for op in ge_graphs[1].op]


@pytest.mark.parametrize("name", [*SETUPS, "MTP", "draft model"])
def test_npugraph_ex_makes_each_attention_an_updated_task(name, monkeypatch, tmp_path):
    backend, k = TorchairBackend("npugraph_ex", tmp_path), SETUPS[name].k if name in SETUPS else 1
    from npugraph_ex._acl_concrete_graph.acl_graph import AclGraph

    runs, call = [], AclGraph.__call__

    def record(self, *args):
        runs.append((self, args))
        if not HAS_NPU:
            raise ReachedDevice
        return call(self, *args)

    monkeypatch.setattr(AclGraph, "__call__", record)
    dispatcher, _ = full_size_dispatcher(SETUPS[name], k) if name in SETUPS else family_dispatcher(name, k)
    readers = dispatcher.round.readers
    with until_the_device():
        dummy_run(dispatcher, backend, [2], show_progress=False)

    ((graph, args),) = runs
    # Each row's length is an input of its own, and none is a reason to capture again.
    lengths = [("index", index) for index, arg in enumerate(args) if isinstance(arg, int)]
    assert len(lengths) == 2 and not graph._unupdated_sym_input_index
    assert list(graph._ops_update_rulers.values()) == [{"actual_seq_lengths_kv": lengths}] * k * len(readers)
    # It copies an input that it does not take for a parameter.
    parameters = {args[index].data_ptr() for index in graph._parameter_user_inputs}
    caches = {cache.data_ptr() for reader in readers for cache in (reader.keys, reader.values)}
    assert caches <= parameters and not graph._user_inputs_mapping


@pytest.mark.parametrize("mode", ["ge", "npugraph_ex"])
def test_the_compiled_round_matches_the_reference_and_never_recompiles(mode, tmp_path):
    head = small_head(max_position_embeddings=272)
    rig = plain_rig(head, 2, runnable(mode, tmp_path), [1, 4])
    with torch.compiler.set_stance("fail_on_recompile"):
        for scenario in matrix.SCENARIOS:
            scenario(Simulation(rig))
    assert set(rig.dispatcher.counts.of("replays")) == {"1", "4"}


def test_a_round_that_npugraph_ex_loads_from_disk_follows_the_lengths(tmp_path):
    plain_rig(small_head(), 1, runnable("npugraph_ex", tmp_path), [4])
    torch._dynamo.reset()
    with torch.compiler.set_stance("fail_on_recompile"):
        matrix.block_boundaries(Simulation(plain_rig(small_head(seed=1), 1, runnable("npugraph_ex", tmp_path), [4])))


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="no mode 'fast'"):
        TorchairBackend("fast")
