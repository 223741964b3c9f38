"""The server's warnings about buckets and acceptance."""

import re

import pytest

from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.serving.report import advice
from tests.engine import families
from tests.engine.harness import engine, run_workload
from tests.engine.live import text

pytestmark = pytest.mark.slow

STOCK = {"enable_lora": True}


@pytest.mark.parametrize(
    ("head", "settings", "is_low", "is_oversize"),
    [
        ("none", {}, True, True),
        ("none", STOCK, True, False),
        ("some", {"speculative": {"num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 6, 0]]}}, False, False),
    ],
    ids=["ours", "stock", "sound"],
)
def test_advice(folders, log, monkeypatch, head, settings, is_low, is_oversize):
    observe = advice.AcceptanceWatch.observe

    def look_without_waiting(*arguments):
        with forbid_host_sync():
            observe(*arguments)

    monkeypatch.setattr(advice.AcceptanceWatch, "observe", look_without_waiting)
    monkeypatch.setattr(advice, "EVERY", 2)
    monkeypatch.setattr(advice, "SAMPLES", 5)
    with engine(folders["target"], folders[head], **settings) as llm:
        run_workload(llm, [[(text(5, seed), 30 + 20 * seed) for seed in range(3)]])
    lengths = re.findall(r"cannot pay at this acceptance: the last 10 rounds gave a request (\S+) tokens", log.text)
    assert [1 <= float(length) < 1.1 for length in lengths] == [True] * is_low
    assert ("largest bucket is 4, and --max-num-seqs is 6" in log.text) == is_oversize


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_k_by_batch_size_is_advised_where_vllm_drops_it(tmp_path, log, ranks):
    from vllm import EngineArgs

    from graph_proposer.engine.settings import read_settings

    target, _ = families.glm4_moe().save(tmp_path)
    speculative = {"method": "graph_mtp", "num_speculative_tokens": 1}
    arguments = EngineArgs(target, skip_tokenizer_init=True, speculative_config=speculative, data_parallel_size=ranks)
    advice.advise_on_buckets(read_settings(arguments.create_engine_config()), [1], stock_buckets=[])
    assert "largest bucket is 1" in log.text
    assert ("num_speculative_tokens_per_batch_size" in log.text) == (ranks == 1)
