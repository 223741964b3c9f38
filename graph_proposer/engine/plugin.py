"""The entry point that every vLLM process runs. An exception here would stop runs that never asked for us."""

import logging
from typing import get_args

from graph_proposer.engine.versions import check_versions
from graph_proposer.families import METHODS, PREFIX

logger = logging.getLogger("vllm.graph_proposer")


def register() -> None:
    try:
        from vllm.config.speculative import MTPModelTypes
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        older_names = dict.fromkeys(get_args(MTPModelTypes), "mtp")  # such as deepseek_mtp, which vLLM still takes
        for name, method in (older_names | {method: method for method in METHODS}).items():
            # By name, so that nothing more of ours is imported until a run asks for the method.
            register_speculative_method(PREFIX + name, f"graph_proposer.engine.config.classes.{method}")
    except Exception as error:
        # vLLM will only say that it does not know the method, so the reason must be in the log above that.
        names = ", ".join(PREFIX + method for method in METHODS)
        logger.warning("graph-proposer cannot offer %s: %s", names, _version_mismatch() or error)


def _version_mismatch() -> Exception | None:
    try:
        check_versions()
    except (ValueError, ImportError) as error:
        return error
    return None
