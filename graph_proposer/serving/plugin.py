"""The entry point that every vLLM process runs. An exception here would stop runs that never asked for us."""

import logging
import re
import sys
from typing import get_args

from graph_proposer.serving.frontend.versions import check_versions

# By name, so that nothing more of ours is imported until a run asks for the method.
METHODS = {
    "graph_eagle3": "graph_proposer.serving.frontend.config.GraphEagle3Config",
    "graph_eagle": "graph_proposer.serving.frontend.config.GraphEagleConfig",
    "graph_mtp": "graph_proposer.serving.frontend.config.GraphMtpConfig",
    "graph_draft_model": "graph_proposer.serving.frontend.config.GraphDraftModelConfig",
}

logger = logging.getLogger("vllm.graph_proposer")


def register() -> None:
    try:
        from vllm.config.speculative import MTPModelTypes
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        aliases = {f"graph_{alias}": METHODS["graph_mtp"] for alias in get_args(MTPModelTypes)}
        for method, config in (METHODS | aliases).items():
            register_speculative_method(method, config)
    except Exception as error:
        # Without the hook, vLLM would only call the method unknown. A command line tells whether it was asked for.
        if any(_names_method(argument) for argument in sys.argv[1:]):
            check_versions()
            raise
        logger.info("graph-proposer is inactive (%s). It needs vLLM 0.35 to offer %s.", error, ", ".join(METHODS))


def _names_method(argument: str) -> bool:
    method = r"graph_(eagle3?|draft_model|(\w+_)?mtp)"
    return bool(re.search(f'"{method}"|(^|=){method}$', argument))
