"""Qwen3-Next's MTP head. Its target has full attention in every layer, because the host has no linear attention."""

import pytest

from tests.engine import families
from tests.engine.harness import run_engine
from tests.engine.test_families import assert_replayed

pytestmark = pytest.mark.slow


def qwen3_next():
    """Its head has the tensors of Qwen3.5's."""
    pair = families.qwen3_5(experts=True)
    config = pair.target.config | {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
    config["rope_parameters"] = {name: x for name, x in config["rope_parameters"].items() if "mrope" not in name}
    return pair._replace(target=pair.target._replace(config=config))


def test_drafts_equal_stocks(tmp_path):
    paths = qwen3_next().save(tmp_path)
    ours, stock = run_engine(*paths, "graph_mtp", {"strict": True}), run_engine(*paths, "mtp")
    assert ours.report["draft_module"].endswith("qwen3_next_mtp")
    assert len(set(stock.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    assert ours.drafts() == stock.drafts()
    assert_replayed(ours)
