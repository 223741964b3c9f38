"""The two things that are read from the call stack, because vLLM gives them to no hook of ours."""

import inspect
import traceback
from typing import Any

from graph_proposer.engine.patches import Patch


def engine_args() -> Any:
    """The only way to --load-format and --download-dir, without which we would judge files that are never loaded.

    vLLM builds the speculative config before the load config, and shows a speculator's config class neither that nor
    the `VllmConfig`. A worker sees both, but by then every process has its own copy of the config that we override.
    """
    engine_args_class = Patch.ENGINE_ARGS.get()
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((owner for owner in owners if isinstance(owner, engine_args_class)), None)


def is_headless() -> bool:
    """Whether this is `vllm serve --headless`, a node with engines and no API server."""
    return any(frame.name == Patch.RUN_HEADLESS.attribute for frame in traceback.extract_stack())
