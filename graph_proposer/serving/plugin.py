"""The entry point that every vLLM process runs. An exception here would stop runs that never asked for us."""

import logging
import sys

from graph_proposer.serving.versions import check_versions

# By name, so that nothing more of ours is imported until a run asks for the method.
METHODS = {"graph_eagle3": "graph_proposer.serving.config.GraphEagle3Config"}

logger = logging.getLogger("vllm.graph_proposer")


def register() -> None:
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        for method, config in METHODS.items():
            register_speculative_method(method, config)
    except Exception as error:
        # Without the hook, vLLM would only call the method unknown. A command line tells whether it was asked for.
        if any(_names_method(argument) for argument in sys.argv[1:]):
            check_versions()
            raise
        logger.info("graph-proposer is inactive (%s). It needs vLLM 0.35 to offer %s.", error, ", ".join(METHODS))


def _names_method(argument: str) -> bool:
    return any(f'"{method}"' in argument or argument.rpartition("=")[2] == method for method in METHODS)
