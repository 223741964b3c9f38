"""Runs `graph-proposer tune` where a test can watch its engines."""

import io
from contextlib import contextmanager, redirect_stdout

import pytest

from graph_proposer.cli import main
from graph_proposer.engine.commands.cost import Cost


def run_tune(*arguments):
    """Returns its output. The engines run in this process, which also spares each of them the import of vLLM."""
    with redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # tune would quieten vLLM for the rest of the process
        patch.setattr("graph_proposer.cli.tune.trial.in_own_process", lambda work, plan: work(plan))
        main(["tune", *map(str, arguments)])
    return output.getvalue()


@contextmanager
def scored_as(verified_draft, head_step=0.06):
    """Puts set costs in place of the timings: a step costs 1, and each verified draft and each head step this much."""
    from graph_proposer.engine.commands.tune_engine import TuneEngine

    def time_round(engine, k):
        return Cost(1 + verified_draft * (k or 0), head_step * min(k or 0, engine.head_steps))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TuneEngine, "time_round", time_round)
        patch.setattr(TuneEngine, "time_prompts", lambda engine, prompts: Cost(0))
        patch.setattr(TuneEngine, "begin_batch", lambda engine, prompts: None)
        patch.setattr(TuneEngine, "longest_answer", 0)
        yield
