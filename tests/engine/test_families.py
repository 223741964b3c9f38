"""Every family's draft tokens against the stock speculator's. `strict` turns any step down into a failure."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import pytest
import torch

from tests.engine import families, models
from tests.engine.families import FAMILIES
from tests.engine.harness import K, assert_replayed, assert_same_drafts, engine, run_engine, run_workload
from tests.engine.live import live

pytestmark = pytest.mark.slow

ONE_OF_EACH = ["EAGLE-3, two layers", "EAGLE", "MTP, GLM-4 MoE", "MTP, Qwen3.5", "draft model, Qwen3"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def saved(family):
        pair = FAMILIES[family]()
        return *pair.save(tmp_path_factory.mktemp("family")), pair.method

    def ours(family, options=None, **settings):
        target, draft, method = saved(family)
        return run_engine(target, draft, f"graph_{method}", {"strict": True} | (options or {}), **settings)

    ours.stock = cache(lambda family: run_engine(*saved(family)))
    return ours


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_equal_stocks(run, family):
    ours, stock = run(family), run.stock(family)
    assert len(set(stock.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    assert ours.drafts() == stock.drafts()
    assert_replayed(ours)


# The setting is read by the method's config, so the families of a method share its values between them.
@pytest.mark.parametrize(
    ("family", "draft_ranks"),
    [
        ("EAGLE-3, two layers", 2),
        ("MTP, GLM-4 MoE", 1),
        ("MTP, Qwen3.5", 2),
        ("draft model, Llama", 1),
        pytest.param("EAGLE", 1, marks=pytest.mark.soak),
        pytest.param("EAGLE-3, Qwen3", 1, marks=pytest.mark.soak),
        pytest.param("draft model, Qwen3", 2, marks=pytest.mark.soak),
    ],
)
def test_two_ranks_draft_as_one_does(run, family, draft_ranks):
    ours = run(family, tensor_parallel_size=2, speculative={"draft_tensor_parallel_size": draft_ranks})
    assert ours.drafts(0) == ours.drafts(1)
    assert_same_drafts(ours, run.stock(family))
    assert_replayed(ours)


@pytest.mark.soak
def test_on_inductor(run):
    """Experts, gates, query norms and a partial rotation. The core's tests compile several layers."""
    ours = run("MTP, Qwen3.5 MoE", {"backend": "inductor", "buckets": [6]})
    assert ours.drafts() == run.stock("MTP, Qwen3.5 MoE").drafts()
    assert_replayed(ours)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_bfloat16_passes_the_self_check(run, family):
    assert_replayed(run(family, dtype="bfloat16"))


def speculator_class(*args, **settings):
    with engine(*args, **settings) as llm:
        return llm.collective_rpc(lambda worker: type(worker.model_runner.speculator))[0]


def test_an_alias_of_mtp_takes_the_prefix(tmp_path):
    folders = families.mimo().save(tmp_path)
    assert speculator_class(*folders, "graph_deepseek_mtp").__name__ == "GraphMTPSpeculator"


def test_multi_module_mtp_drafts_as_stock_does_and_says_so(tmp_path):
    target, _ = families.qwen3_5(modules=K).save(tmp_path)
    with live(target, None, "graph_mtp") as server:
        ours = run_workload(server.llm)
        assert server.state() == ("stock", "drafts that need MultiModuleMTPSpeculator", "not_run", [])
    assert ours.drafts() == run_engine(target, None, "mtp").drafts()


def test_an_eagle_heads_fc_bias_is_used_by_the_round_and_by_vllms_module(tmp_path):
    """Stock drops it. But with a constant in the embedding's first column, stock can hold it as a column of fc."""
    pair, bias = families.eagle(), torch.linspace(-1, 1, models.HIDDEN)
    embedding, fc = pair.target.tensors["model.embed_tokens.weight"].clone(), pair.draft.tensors["fc.weight"].clone()
    embedding[:, 0], fc[:, 0] = 1, 0
    with_bias = pair.draft.tensors | {"embed_tokens.weight": embedding, "fc.weight": fc.clone(), "fc.bias": bias}
    fc[:, 0] = bias
    in_weight = pair.draft.tensors | {"embed_tokens.weight": embedding, "fc.weight": fc}
    folders = [
        pair._replace(draft=pair.draft._replace(tensors=x)).save(tmp_path / str(id(x))) for x in (with_bias, in_weight)
    ]
    # Under strict, the self-check holds vLLM's module to the round.
    assert (
        run_engine(*folders[0], "graph_eagle", {"strict": True}).drafts() == run_engine(*folders[1], "eagle").drafts()
    )


def _add_rms_norm_in_float32(x, residual, weight, eps):
    """NVIDIA's kernel takes only 16 bits, in which drafts could not be compared exactly."""
    return torch.rms_norm(x if residual is None else residual.add_(x), weight.shape, 1 + weight, eps)


def as_on_a_gpu(monkeypatch, vendor):
    """Builds that vendor's own class of the head. Its Triton kernels run in the interpreter."""
    from vllm.model_executor.models.registry import ModelRegistry, _RegisteredModel

    monkeypatch.setattr("vllm.model_executor.model_loader.utils._MODEL_ARCH_BY_HASH", {})
    # AMD's norm kernel lies in another model's package, whose __init__ needs torchvision.
    name = "vllm.models.minimax_m3"
    monkeypatch.setitem(sys.modules, name, module_from_spec(find_spec(name)))
    module = import_module(f"vllm.models.qwen3_5.{vendor}.mtp")
    for name in ("Qwen3_5MTP", "Qwen3_5MoeMTP"):
        monkeypatch.setitem(ModelRegistry.models, name, _RegisteredModel.from_model_cls(getattr(module, name)))


@pytest.mark.parametrize(("vendor", "family", "ranks"), [("amd", "MTP, Qwen3.5", 1), ("nvidia", "MTP, Qwen3.5 MoE", 2)])
def test_a_gpus_own_class_of_qwen3_5(run, monkeypatch, vendor, family, ranks):
    """Its norms are of another class, and its experts leave the sum across ranks to the next norm."""
    expected = run.stock(family)
    as_on_a_gpu(monkeypatch, vendor)
    monkeypatch.setattr("vllm.models.qwen3_5.nvidia.model.flashinfer_trtllm_fused_allreduce_norm", object())
    monkeypatch.setattr("vllm.models.qwen3_5.nvidia.model.gemma_add_rms_norm", _add_rms_norm_in_float32)
    ours = run(family, tensor_parallel_size=ranks)
    assert ours.report["draft_module"] == f"vllm.models.qwen3_5.{vendor}.mtp"
    assert_same_drafts(ours, expected)
    assert_replayed(ours)
