import gc
import logging
from functools import cache
from unittest.mock import patch

import pytest

from tests.engine import in_process, models
from tests.engine.harness import run_engine
from tests.engine.heads import HEADS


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
    with in_process.models_import_here():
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
