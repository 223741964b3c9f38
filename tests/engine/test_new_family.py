"""A new family is one folder and one row. This one is EAGLE with a hidden state that is halved as it enters."""

import pytest

from graph_proposer import families as record
from tests.engine import families
from tests.engine.checking import check, served
from tests.engine.harness import assert_same_drafts, run_engine

pytestmark = pytest.mark.slow

NAME = "EagleHalvingForCausalLM"
SOURCE = f"""
from graph_proposer.families import eagle
from graph_proposer.families.eagle.maths import Eagle
from graph_proposer.families.family import Architecture, Family


class HalvingEagle(Eagle):
    def enter(self, tokens, hidden, positions):
        return super().enter(tokens, hidden / 2, positions)


FAMILY = Family(architectures={{"{NAME}": Architecture(HalvingEagle, eagle.borrow)}}, files=eagle.FAMILY.files)
"""


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Of a target and a head, whose class a plugin has added to vLLM."""
    from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM
    from vllm.model_executor.models.registry import ModelRegistry, _RegisteredModel

    def forward(self, input_ids, positions, hidden_states, inputs_embeds=None):
        return EagleLlamaForCausalLM.forward(self, input_ids, positions, hidden_states / 2, inputs_embeds)

    module = type(NAME, (EagleLlamaForCausalLM,), {"forward": forward})
    monkeypatch.setitem(ModelRegistry.models, NAME, _RegisteredModel.from_model_cls(module))
    pair = families.FAMILIES["EAGLE"]()
    draft = pair.draft._replace(config=pair.draft.config | {"architectures": [NAME]})
    return pair._replace(draft=draft).save(tmp_path)


def test_a_folder_and_a_row_put_a_draft_in_the_graph(paths, tmp_path, monkeypatch):
    by_stock = run_engine(*paths, "graph_eagle")
    assert by_stock.report["handed_over"] == "this draft architecture"
    assert served(check(*paths)) == ("stock", "this draft architecture")

    (tmp_path / "halving").mkdir()
    (tmp_path / "halving" / "__init__.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(record, "FAMILIES", [*record.FAMILIES, record.METHODS["eagle"]._replace(package="halving")])
    report = check(*paths)
    assert (report["problems"], served(report)) == ([], ("graph", None))
    ours = run_engine(*paths, "graph_eagle", {"strict": True})
    assert ours.report["buckets"] == [1, 4]
    assert_same_drafts(ours, by_stock)
