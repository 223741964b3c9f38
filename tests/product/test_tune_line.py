"""The line that `tune` prints, from set costs and with no engine."""

import pytest

from graph_proposer.cli.tune.result import BatchCosts, Result
from graph_proposer.engine.commands.cost import Cost


@pytest.mark.parametrize(("draft", "k"), [({}, 3), ({"modules": 2}, 4), ({"modules": 6}, 3), ({"is_block": True}, 6)])
def test_its_k_suits_the_draft_while_the_schedule_has_the_best(draft, k):
    batch = BatchCosts(1, Cost(0), 10, [Cost(10, steps) for steps in range(7)])
    result = Result({"max_num_seqs": 4}, {}, [0.9, 0.8, 0.7, 0, 0, 0], 100, [batch], [], **draft)
    assert result.speculative_config == {
        "num_speculative_tokens": k,
        "num_speculative_tokens_per_batch_size": [[1, 4, 3]],
    }
