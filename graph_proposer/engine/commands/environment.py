"""Prepares a command's process for vLLM. vLLM reads its variables as it is imported, so they are set before that."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec

import torch

from graph_proposer.engine.versions import check_versions


def needs_host_platform() -> bool:
    """Whether vLLM would find no platform of its own, since there is no accelerator and this is not its CPU build."""
    has_cpu_backend = "cpu" in version("vllm") or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    return not (has_cpu_backend or torch.accelerator.is_available() or find_spec("vllm_ascend"))


def load_vllm() -> None:
    """Imports vLLM, on the host platform if it has no other."""
    check_versions()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if needs_host_platform():
        os.environ.setdefault("GRAPH_PROPOSER_HOST", "1")
    import vllm.entrypoints.common.cli_args  # noqa: F401


def prepare_to_measure() -> None:
    """Makes engines run in this process, where a command can reach into them, and log only errors."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    level = os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # vLLM applies the level only as an engine starts. Its imports log before that, some with a traceback.
    logger = logging.getLogger("vllm")
    if logger.level == logging.NOTSET:
        logger.setLevel(level.upper())


@contextmanager
def keeping_stdout_clean() -> Iterator[None]:
    """Sends standard output to standard error, since vLLM, its workers and their native libraries all log there."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
