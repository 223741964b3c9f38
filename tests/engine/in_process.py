"""Sets this process up to run engines on the host platform. Import it before vLLM."""

import os
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest

from tests.engine import forks

# The engine runs in this process, which saves importing vLLM for each one.
os.environ.update(GRAPH_PROPOSER_HOST="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="fork")
forks.install()


@contextmanager
def models_import_here():
    """vLLM inspects each new architecture in a process of its own, which takes as long as ten tiny engines.

    Its Qwen3.5 also imports two image processors that need torchvision. No test calls them.
    """
    from vllm.model_executor.models import registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_run_in_subprocess", lambda function: function())
        for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
            module = ModuleType(f"transformers.models.{name}")
            module.smart_resize = None
            patch.setitem(sys.modules, module.__name__, module)
        yield
