import gc
import logging
import os
import sys
from functools import cache
from types import ModuleType
from unittest.mock import patch

import pytest

from tests.engine import forks, models
from tests.engine.harness import run_engine
from tests.support.heads import EVERY_VARIANT, random_head

# The engine runs in this process, which saves importing vLLM for each one.
os.environ.update(GRAPH_PROPOSER_HOST="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="fork")
forks.install()

HEADS = {
    "none": random_head(),  # with its own embedding and a reduced vocabulary
    "some": models.partial_head(),
    "all": models.perfect_head(),
    "variants": random_head(**EVERY_VARIANT),
}


@pytest.fixture(autouse=True, scope="module")
def no_forced_collections():
    """vLLM forces a dozen per engine to free device memory, which is a third of a tiny engine's life."""
    with patch.object(gc, "collect", lambda generation=2: 0):
        yield


@pytest.fixture(autouse=True, scope="module")
def no_groups_left():
    """An engine that fails to start leaves its process groups and variables, which the next file's would take."""
    yield
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
    from vllm.envs import disable_envs_cache

    destroy_model_parallel()
    destroy_distributed_environment()
    disable_envs_cache()


@pytest.fixture(autouse=True, scope="session")
def host_worker_first():
    """It replaces helpers that vLLM's runner binds as it is imported, and some tests import the runner themselves."""
    import graph_proposer.host.worker  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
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


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models with spaces")
    saved = HEADS | {"all": models.without_shared(HEADS["all"]), "target": models.target()}
    return {name: models.save(checkpoint, root / name) for name, checkpoint in saved.items()}


@pytest.fixture(scope="session")
def shared_run(folders):
    """The default engine's run with a head and a method, made once."""
    return cache(lambda head, method: run_engine(folders["target"], folders[head], method))


@pytest.fixture
def log(caplog):
    """vLLM's logger does not propagate to the root, where pytest listens."""
    from vllm.config.logging import LoggingConfig
    from vllm.logger import configure_logging_if_needed

    configure_logging_if_needed(LoggingConfig())  # or the first engine would, and that drops the handler below
    logger = logging.getLogger("vllm.graph_proposer")
    with patch.object(logger, "handlers", [caplog.handler]), patch.object(logger, "propagate", False):
        yield caplog
