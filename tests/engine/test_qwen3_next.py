"""Qwen3-Next's MTP head. Its target has full attention in every layer, because the host has no linear attention."""

import pytest

from tests.engine.families import qwen3_next
from tests.engine.harness import assert_replayed, run_engine

pytestmark = pytest.mark.slow


def test_drafts_equal_stocks(tmp_path):
    paths = qwen3_next().save(tmp_path)
    ours, stock = run_engine(*paths, "graph_mtp", {"strict": True}), run_engine(*paths, "mtp")
    assert ours.report["draft_module"].endswith("qwen3_next_mtp")
    assert len(set(stock.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    assert ours.drafts() == stock.drafts()
    assert_replayed(ours)
