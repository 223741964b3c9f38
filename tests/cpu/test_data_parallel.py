"""A data-parallel server on vLLM's CPU backend. The target must be dense, so the ranks are independent engines."""

import pytest

from tests.cpu.engines import NO_GRAPHS, SETTINGS
from tests.engine.controls import counted
from tests.engine.families import FAMILIES
from tests.engine.two_ranks import EVERY_KIND, Pair


@pytest.mark.soak
def test_each_rank_runs_our_round_for_a_stand_alone_draft(tmp_path, monkeypatch):
    from graph_proposer.host import stores

    stores.install()  # an installed CPU build would listen on every interface while it starts
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")  # or vLLM would want a NUMA node for each rank
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")
    folders = FAMILIES["draft model, Qwen3"]().save(tmp_path)
    options = {"backend": "auto", "strict": True}
    with Pair(tmp_path, *folders, "draft_model", options, has_experts=False, **SETTINGS | NO_GRAPHS) as pair:
        ranks = pair.serve(*EVERY_KIND)
    for rank in ranks:
        assert rank["handed_over"] is None and len(rank["steps"]) > 3
        assert not counted(rank, "stock_rounds")
