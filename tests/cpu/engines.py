"""The engine tests' harness, with the settings that vLLM's CPU backend needs."""

from tests.engine import harness

# Blocks there hold a multiple of 32 positions. The target is not compiled, since that takes a minute.
SETTINGS = {"block_size": 32, "compilation_config": {"mode": 0}, "kernel_config": {"enable_jit_warmup": False}}
# With no graphs the round runs on the same kernels, and needs no half minute of compiling.
NO_GRAPHS = {"enforce_eager": True}


def engine(target, draft, method, options=None, **settings):
    options = {"backend": "auto", "strict": True} | (options or {})
    return harness.engine(target, draft, method, options, **SETTINGS | settings)


def run_engine(*args, waves=None, **settings):
    with engine(*args, **settings) as llm:
        return harness.run_workload(llm, waves)


def assert_our_round_drafted(run):
    assert run.report["handed_over"] is None and len(run.report["steps"]) > 5
