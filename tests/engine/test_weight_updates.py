"""Reinforcement learning: rollouts, sleep and updates of the target and the draft, with the graphs kept throughout."""

import gc
import json
import os
import re
import runpy
import sys
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from safetensors.torch import save_file

from graph_proposer.capture import inductor
from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.round.operators.cpu import CpuOperators
from tests.engine import families, faults, models
from tests.engine.block_drafts import DRAFTS, REDUCED, assert_drafts_as, poison_the_cache_and_steer_acceptance
from tests.engine.harness import run_engine, run_workload
from tests.engine.live import greedy, live, metric, text
from tests.engine.training import SHARED, Trainer, nudged, rollouts, serving
from tests.support.blocks import random_block
from tests.support.examples import EXAMPLE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

CYCLES = int(os.environ.get("SOAK_CYCLES", 3))
PROBABILISTIC, STRICT = {"draft_sample_method": "probabilistic"}, {"strict": True}


@pytest.fixture
def packed(monkeypatch):
    """The compiled backend's packed copies, under a backend that reads addresses as a graph does."""
    monkeypatch.setattr(faults.OPERATORS_FOR, lambda *args: CpuOperators())


def tensor_bytes():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor or issubclass(type(x), torch.nn.Parameter))
    storages = (x.untyped_storage() for x in tensors if x.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_cycles_give_the_references_drafts_and_stocks_samples(tmp_path, packed):
    expected, trainer = [], Trainer(tmp_path)
    with serving(tmp_path, "eagle3", None, PROBABILISTIC, sleep_preserve_parameter_names=["draft.*"]) as stock:
        for cycle in range(CYCLES):
            trainer.step(stock.llm)
            expected.append(rollouts(stock, cycle))

    trainer, held = Trainer(tmp_path), []
    with serving(tmp_path, "graph_eagle3", STRICT, PROBABILISTIC) as server:
        captures = metric("captures_total")
        for cycle, (tokens, logprobs) in enumerate(expected):
            trainer.step(server.llm)
            audits, found = metric("audits_total"), rollouts(server, cycle)
            assert (metric("audits_total") - audits)["passed",] >= 2
            assert found[0] == tokens and found[1] == pytest.approx(logprobs, abs=1e-4)
            server.serve().assert_matches_reference(trainer.head)
            server.record()  # lets go of what it has recorded
            held.append(tensor_bytes())
        assert metric("captures_total") == captures and server.state() == ("replay", "", "passed", [1, 4])
    assert max(held[2:]) <= 1.01 * held[1], "by the second cycle the trainer holds both of its models"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_int8_drafts_as_an_engine_that_started_on_the_new_weights(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(faults.OPERATORS_FOR, lambda *args: CpuOperators(int8=True))
    trainer = Trainer(tmp_path)
    with serving(tmp_path, options=STRICT, tensor_parallel_size=ranks) as server:
        captures = metric("captures_total")
        for _ in range(CYCLES):
            trainer.step(server.llm)
            run = server.serve()
            run.assert_matches_reference(trainer.head, tie=0.3)
        assert metric("captures_total") == captures
        server.set_up_again()  # quantizes anew, into new memory
        assert server.serve().drafts() == run.drafts()


@pytest.mark.soak
def test_a_compiled_block_draft_needs_no_compile_and_no_capture(tmp_path, monkeypatch):
    """In int8. Logits have a spread of about 1.5, so a wrong draft falls short by about 4."""
    trainer = Trainer(tmp_path, draft := DRAFTS["dspark"])
    options = STRICT | {"backend": "inductor", "buckets": [6], "quantization": "int8"}
    monkeypatch.setattr(inductor, "cached_build", build := Mock(wraps=inductor.cached_build))
    with serving(tmp_path, "graph_dspark", options, draft=draft) as server:
        server.llm.collective_rpc(poison_the_cache_and_steer_acceptance)
        with patch("tests.engine.recorder.forbid_host_sync", forbid_host_sync):
            assert_drafts_as(run_workload(server.llm), draft, tie=1.0)
        assert build.called
        build.reset_mock()
        captures = metric("captures_total")
        for _ in range(CYCLES):
            trainer.step(server.llm)
            run = server.serve([(text(length, length), greedy(24)) for length in (3, 14, 30)])
            assert_drafts_as(run, trainer.now["draft"], trainer.now["target"], tie=1.0)
        assert not build.called and metric("captures_total") == captures
        assert server.state() == ("inductor", "", "passed", [6])


def test_a_block_draft_follows_the_output_layer_that_it_borrows(tmp_path, packed):
    trainer = Trainer(tmp_path, draft := DRAFTS["dflash"])
    with serving(tmp_path, "graph_dflash", STRICT | {"buckets": [3]}, draft=draft) as server:
        captures = metric("captures_total")
        for _ in range(CYCLES):
            trainer.step(server.llm)
            assert_drafts_as(server.serve(), trainer.now["draft"], trainer.now["target"])
        assert metric("captures_total") == captures and server.state() == ("replay", "", "passed", [3])


def test_sampled_block_drafts_follow_a_new_reduced_vocabulary(tmp_path):
    trainer = Trainer(tmp_path, old := DRAFTS["dspark, speculators"])
    trainer.now["draft"] = new = random_block("dspark", seed=1, **REDUCED, sample_from_anchor=False)
    with serving(tmp_path, "graph_dspark", STRICT | {"buckets": [3]}, PROBABILISTIC, old) as server:
        trainer.send(server.llm, "draft")
        assert_drafts_as(server.serve(), new)
        assert server.state() == ("replay", "", "passed", [3])
        assert "compute_logits" not in vars(server.speculator.model), "vLLM's module was changed"


def test_after_an_update_that_failed_the_next_whole_one_gives_right_drafts(tmp_path, packed):
    trainer = Trainer(tmp_path)
    with serving(tmp_path, options=STRICT) as server:
        llm, captures = server.llm, metric("captures_total")
        for model, bad in product(("draft", "target"), ("misshapen", "the connection is lost")):
            save_file({"fc.weight" if model == "draft" else "lm_head.weight": torch.ones(3, 3)}, tmp_path / "misshapen")
            trainer.train(model)
            llm.update_weights(trainer.begin(llm, model)[0])
            with pytest.raises((AssertionError, FileNotFoundError)):
                llm.update_weights({"update_info": {"path": str(tmp_path / bad)}})
            trainer.train(model)
            trainer.send(llm, model)
            server.serve().assert_matches_reference(trainer.head)
        assert metric("captures_total") == captures


@pytest.mark.parametrize(
    ("mode", "settings"),
    [("direct", {}), ("layerwise", {}), ("layerwise", {"enable_lora": True})],
    ids=["direct", "layerwise", "stock drafts"],
)
def test_an_update_of_the_draft_leaves_the_target_as_it_is(tmp_path, monkeypatch, log, mode, settings):
    """The head's file has copies of two of the untrained target's layers, so vLLM shares them."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    copies = {ours: models.target().tensors[its] for ours, its in SHARED.items()}
    draft = Trainer.untrained()["draft"]
    trainer = Trainer(tmp_path, draft := draft._replace(tensors=draft.tensors | copies))

    def target_tensors(worker):
        return {name: tensor.clone() for name, tensor in worker.get_model().state_dict().items()}

    def load_directly(worker):
        worker.get_draft_model().load_weights(trainer.now["draft"].tensors.items())

    with serving(tmp_path, draft=draft, **settings) as server:
        llm = server.llm
        for name in ("target", "draft"):
            trainer.train(name)
        if settings:  # vLLM cannot send a target that LoRA has wrapped, and the head's copies now differ anyway
            trainer.now["target"] = models.target()
        else:
            trainer.send(llm, "target")
        (expected,) = llm.collective_rpc(target_tensors)
        for update in (partial(trainer.send, llm, "draft"), partial(llm.collective_rpc, load_directly)):
            update()
            torch.testing.assert_close(llm.collective_rpc(target_tensors)[0], expected, rtol=0, atol=0)
        trainer.now["draft"] = models.without_shared(trainer.now["draft"])
        trainer.send(llm, "draft")  # a trainer that has read the log may leave them out
        server.serve().assert_matches_reference(trainer.head)
    assert sorted(re.findall(r"An update of the draft holds (\S+),", log.text)) == [
        "lm_head.weight",
        "model.embed_tokens.weight",
    ]


def test_a_round_between_two_chunks_captures_nothing(tmp_path, monkeypatch, packed):
    """The layerwise mode takes a layer's tensors away until all of them have come."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    trainer = Trainer(tmp_path)
    with serving(tmp_path, options=STRICT) as server:
        llm, captures = server.llm, metric("captures_total")
        trainer.train("draft")
        for chunk in trainer.begin(llm, "draft"):
            llm.update_weights(chunk)
            server.speculator.proposer.lifecycle.prepare(SimpleNamespace(is_dummy=False, has_cache=True))
        llm.finish_weight_update()
        server.serve().assert_matches_reference(trainer.head)
        assert metric("captures_total") == captures


def test_a_sparse_update_of_the_layers_that_the_head_borrows(tmp_path, packed):
    trainer = Trainer(tmp_path)
    with serving(tmp_path, options=STRICT, weight_transfer_config={"backend": "sparse_files"}) as server:
        changes = {name: trainer.now["target"].tensors[name].clone() for name in SHARED.values()}
        for tensor in changes.values():
            tensor[::2] *= -1
        trainer.now["target"].tensors.update(changes)
        save_file(changes, tmp_path / "changes")
        server.llm.start_weight_update()
        server.llm.update_weights({"update_info": {"path": str(tmp_path / "changes")}})
        server.llm.finish_weight_update()
        server.serve().assert_matches_reference(trainer.head)


def test_an_mtp_head_as_verl_updates_it(tmp_path, packed):
    """It gives each bucket of the actor's tensors to both models, and then runs vLLM's post-processing on both."""
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    pair = families.mimo()
    new = nudged(pair.target, 1)

    def update(worker):
        models_and_configs = [
            (worker.get_model(), worker.model_config),
            (worker.get_draft_model(), worker.speculative_config.draft_model_config),
        ]
        for first in range(3):
            for model, _ in models_and_configs:
                model.load_weights(list(new.tensors.items())[first::3])
        for model, config in models_and_configs:
            process_weights_after_loading(model, config, worker.device)

    stock = run_engine(models.save(new, tmp_path / "new"), None, "mtp")
    with live(*pair.save(tmp_path), "graph_mtp", STRICT, enable_sleep_mode=True, load_format="dummy") as server:
        captures = metric("captures_total")
        server.llm.sleep(level=2)
        server.llm.wake_up(tags=["weights"])
        server.llm.collective_rpc(update)
        server.llm.wake_up(tags=["kv_cache"])
        assert run_workload(server.llm).drafts() == stock.drafts() and metric("captures_total") == captures


def test_over_http(tmp_path):
    """The head starts out useless, and is sent one that is always right."""
    heads = [models.without_shared(head) for head in (models.perfect_head(), models.perfect_head())]
    heads[0].tensors["midlayer.self_attn.o_proj.weight"].neg_()
    useless, perfect = (models.save(head, tmp_path / str(index)) for index, head in enumerate(heads))
    speculative = {"method": "graph_eagle3", "model": useless, "num_speculative_tokens": 3}
    command = [
        *(
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            models.save(models.target(), tmp_path / "target"),
        ),
        *("--host", "127.0.0.1", "--skip-tokenizer-init", "--dtype", "float32", "--max-num-seqs", "1"),
        *("--speculative-config", json.dumps(speculative | {"speculator_options": {"backend": "replay"}})),
        *("--weight-transfer-config", '{"backend": "files"}', "--worker-extension-cls", "tests.engine.transfer.Files"),
    ]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    demo = runpy.run_path(EXAMPLE / "demo.py")
    with demo["serving"](command, cwd=EXAMPLE.parents[1], env=environment) as client:

        def rounds_for_an_answer(prompt):
            before = demo["read_metrics"](client)["graph_proposer_replays_total"]["1"]
            request = {"prompt": prompt, "max_tokens": 25, "temperature": 0, "ignore_eos": True}
            client.post("/v1/completions", json=request, timeout=120).raise_for_status()
            return demo["read_metrics"](client)["graph_proposer_replays_total"]["1"] - before

        assert rounds_for_an_answer([1, 2, 3]) > 20
        for route, body in (
            ("start_draft_weight_update", None),
            ("update_weights", {"update_info": {"path": f"{perfect}/model.safetensors"}}),
            ("finish_weight_update", None),
        ):
            client.post(f"/{route}", json=body, timeout=120).raise_for_status()
        assert rounds_for_an_answer([1, 2, 3]) < 10
