"""DeepSeek-V3's MTP head, which stock drafts for."""

import pytest

from tests.engine.deepseek import deepseek_v3, plain_attention
from tests.engine.harness import run_engine, run_workload
from tests.engine.live import live

pytestmark = pytest.mark.slow


def test_it_is_handed_over_and_drafts_as_plain_mtp_does(tmp_path):
    target, _ = deepseek_v3().save(tmp_path)
    with plain_attention():
        with live(target, None, "graph_mtp") as server:
            ours = run_workload(server.llm)
            assert server.state() == ("stock", "this draft architecture", "not_run", [])
        stock = run_engine(target, None, "mtp")
    assert len(set(stock.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    assert ours.drafts() == stock.drafts()
