"""These tests run on vLLM's own CPU backend. `make test-cpu` provides one."""

import gc
import os
from unittest.mock import patch

import pytest

# The engine runs in this process, which saves importing vLLM for each one.
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")


@pytest.fixture(autouse=True, scope="session")
def on_the_cpu_backend():
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    assert current_platform.is_cpu(), "These tests need vLLM's CPU backend. Run `make test-cpu`."
    # vLLM would start a process to inspect each architecture, and force a dozen collections for each engine.
    with patch.object(registry, "_run_in_subprocess", lambda function: function()), patch.object(gc, "collect"):
        yield
