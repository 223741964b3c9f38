"""A shortlist in a running engine: each draft is the best listed token, and the text is the target's."""

from unittest.mock import patch

import pytest
import torch

from graph_proposer.round.operators.cpu import CpuOperators
from graph_proposer.selfcheck.picks import shortfall
from tests.engine import faults, models
from tests.engine.deepseek import deepseek_v3, plain_attention
from tests.engine.families import FAMILIES
from tests.engine.harness import engine, run_engine, run_workload
from tests.engine.heads import HEADS
from tests.engine.live import live, metric
from tests.engine.models import VOCAB
from tests.engine.reloads import OWN, SHARED, load, paths as paths, reload, target
from tests.engine.sampling import MIXED, PROBABILISTIC, generate
from tests.support.heads import Checkpoint
from tests.support.inside import head_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

# As in a real list, most ids are low. So the second of two ranks holds few of them, and has to be sent rows.
IDS = [*range(0, 120), *range(131, VOCAB, 9)]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    path = tmp_path_factory.mktemp("lists") / "my list.txt"
    path.write_text("".join(f"{each}\n" for each in reversed(IDS)))
    return {"shortlist": str(path), "strict": True}


def cut_down(head):
    """The head as it would be exported with the listed rows alone."""
    rows = torch.arange(len(head.tensors["lm_head.weight"]))
    tokens = rows + head.tensors.get("d2t", 0)
    listed = torch.isin(tokens, torch.tensor(IDS))
    d2t = tokens[listed] - torch.arange(int(listed.sum()))
    return head._replace(tensors=head.tensors | {"lm_head.weight": head.tensors["lm_head.weight"][listed], "d2t": d2t})


def drafted(run):
    return {token for drafts in run.drafts().values() for token in drafts}


def test_a_padded_head_under_tensor_parallelism(folders, shared_run, options, tmp_path):
    config, tensors = HEADS["some"]
    rows = {name: torch.cat([tensors[name], torch.ones(2, models.HIDDEN)]) for name in SHARED}
    padded = Checkpoint(config | {"vocab_size": VOCAB + 2, "draft_vocab_size": VOCAB + 2}, tensors | rows)
    states = torch.randn(3, models.HIDDEN)

    def ungathered(worker):
        """As stock's DSpark asks for logits under batch-sharded sampling."""
        model = worker.get_draft_model()
        return model.logits_processor.forward(model.lm_head, states, skip_gather=True).tolist()

    pair = folders["target"], models.save(padded, tmp_path)
    with engine(*pair, options=options | {"buckets": [6]}, tensor_parallel_size=2) as llm:
        run, shards = run_workload(llm), llm.collective_rpc(ungathered)
    logits = torch.cat(list(map(torch.tensor, shards)), 1)
    assert logits.shape[1] == VOCAB + 64 and logits.isfinite().any(0).nonzero()[:, 0].tolist() == IDS
    torch.testing.assert_close(logits[:, IDS], states @ tensors["lm_head.weight"][IDS].T)
    stock = shared_run("some", "eagle3")
    assert run.texts == stock.texts and run.drafts(0) == run.drafts(1) and not drafted(stock) <= set(IDS)
    run.assert_matches_reference(cut_down(HEADS["some"]))


def test_on_top_of_a_heads_own_vocabulary(folders, options):
    head = HEADS["none"]
    with live(folders["target"], folders["none"], options=options) as server:
        server.serve().assert_matches_reference(cut_down(head))
        assert head_of(server.speculator).weights.lm_head.size == len(cut_down(head).tensors["d2t"]) < len(IDS)

        # A reload that maps the rows otherwise, and leaves fewer of them on the list.
        rows = torch.arange(len(head.tensors["d2t"]))
        other = head._replace(tensors=head.tensors | {"d2t": VOCAB - 1 - 2 * rows})
        load(server, "get_draft_model", other)
        server.serve().assert_matches_reference(cut_down(other))


class TestAHeadThatSharesTheTargetsLayer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(paths, options):
        from vllm.v1.worker.gpu import model_runner

        class Profiler(model_runner.DeviceMemoryProfiler):
            def __exit__(self, *error):
                at_exit.extend(each.layer.weight.data_ptr() for each in made)
                return super().__exit__(*error)

        from graph_proposer.engine.draft.shortlist import ShortLayer

        made, at_exit, refresh = [], [], ShortLayer.refresh
        with (
            patch.object(model_runner, "DeviceMemoryProfiler", Profiler),
            patch.object(ShortLayer, "refresh", lambda self: (made.append(self), refresh(self))),
            live(paths["old"], paths["head"], options=options, enable_sleep_mode=True) as server,
        ):
            server.profiled = at_exit
            yield server

    @staticmethod
    def head(name):
        shared = {ours: target(name).tensors[its] for ours, its in SHARED.items()}
        return cut_down(OWN._replace(tensors=OWN.tensors | shared))

    def test_the_copy_is_made_while_vllm_measures_the_weights(self, server):
        assert server.profiled == [head_of(server.speculator).weights.lm_head.layer.weight.data_ptr()]

    def test_a_deep_sleep_and_a_reload_need_no_new_graphs(self, server, paths):
        captures = metric("captures_total")
        server.serve().assert_matches_reference(self.head("old"))
        server.llm.sleep(level=2)
        (short,) = server.speculator.stock.shortlist.layers.values()
        for tensor in filter(torch.is_tensor, [*vars(short).values(), short.layer.weight]):
            tensor.untyped_storage().fill_(0)  # as a device would lose them
        server.llm.wake_up()
        reload(server, paths["new"])
        server.serve().assert_matches_reference(self.head("new"))
        assert metric("captures_total") == captures

    def test_int8_follows_a_reload_too(self, server, paths, monkeypatch):
        monkeypatch.setattr(faults.OPERATORS_FOR, lambda *args: CpuOperators(int8=True))
        server.set_up_again()
        for name in ("old", "new"):
            reload(server, paths[name])
            server.serve().assert_matches_reference(self.head(name), tie=0.15)
        assert head_of(server.speculator).operators.is_quantized

    @pytest.mark.parametrize(
        ("part", "name", "value", "message"),
        [
            ("lm_head", "quant_method", object(), "is quantized or packed"),
            ("lm_head", "tp_size", 8, "split otherwise"),
            ("logits_processor", "logits_as_input", True, "not one of vLLM's own"),
            ("logits_processor", "org_vocab_size", 100, "a vocabulary of its own"),
            ("", "compute_logits", lambda states: states, "without vLLM's logits processor"),
        ],
    )
    def test_a_layer_that_cannot_be_cut_is_refused(self, server, monkeypatch, part, name, value, message):
        from vllm.config import set_current_vllm_config

        from graph_proposer.engine.draft.shortlist import Shortlist

        speculator = server.speculator
        monkeypatch.setattr(speculator.model.get_submodule(part), name, value)
        with set_current_vllm_config(speculator.vllm_config), pytest.raises(ValueError, match=message):
            Shortlist(speculator, speculator.platform, torch.nn.Module(), IDS)


def test_a_draft_model_samples_from_the_list(tmp_path, options):
    """The self-check has held the drafts to these stored logits, which are what the verifier goes by."""
    pair = FAMILIES["draft model, Llama"]()
    with live(*pair.save(tmp_path), "graph_draft_model", options | {"buckets": [2]}, PROBABILISTIC) as server:
        server.record()
        generate(server.llm, MIXED[2])
        drafts = {token for each in server.run_of({}).report["proposals"] for token in each.drafts}
        stored = server.speculator.draft_logits.values.flatten(0, 1)
    assert len(drafts) > 3 and drafts <= set(IDS)
    assert {tuple(row.isfinite().nonzero()[:, 0].tolist()) for row in stored if row.any()} == {tuple(IDS)}


def test_under_a_hand_over(tmp_path, options):
    pair = deepseek_v3()
    with plain_attention(), live(*pair.save(tmp_path), "graph_mtp", options | {"strict": False}) as server:
        model = server.speculator.model
        ours, shortlist = run_workload(server.llm), server.speculator.stock.shortlist
        assert server.state()[0] == "stock"

        # Stock again on the whole layer, with the other tokens masked.
        compute, mask = model.compute_logits, torch.full((VOCAB,), -torch.inf).index_fill(0, torch.tensor(IDS), 0)
        with patch.dict(shortlist.layers, clear=True):
            server.record()
            whole = run_workload(server.llm)
            with patch.object(model, "compute_logits", lambda *args, **kwargs: compute(*args, **kwargs) + mask):
                server.record()
                masked = run_workload(server.llm)
        assert list(ours.texts.values()) == list(whole.texts.values()) and not drafted(whole) <= set(IDS)
        assert ours.drafts() == masked.drafts()

        # After a reload, and by the ways that spare the gathering of logits.
        rolled = {name: x.roll(1, 0) for name, x in pair.target.tensors.items() if name == "lm_head.weight"}
        load(server, "get_model", pair.target._replace(tensors=rolled))
        server.serve()
        (layer,), states = shortlist.layers, torch.randn(9, models.HIDDEN)
        processor, logits = model.model.logits_processor, states @ rolled["lm_head.weight"].T + mask
        with torch.inference_mode():
            torch.testing.assert_close(processor(layer, states), logits)
            assert shortfall(logits, processor.get_top_tokens(layer, states)) == 0
            assert torch.equal(processor.get_top_k_tokens(layer, states, 4)[0], logits.topk(4).indices)


def test_a_list_for_a_larger_vocabulary_stops_the_start(folders, tmp_path):
    (tmp_path / "list").write_text(f"1\n{VOCAB}\n")
    with pytest.raises(ValueError, match=f"such as {VOCAB}, are outside the vocabulary"):
        run_engine(folders["target"], folders["some"], options={"shortlist": str(tmp_path / "list")})
