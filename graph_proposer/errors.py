"""Puts another library's error on one line, for a message of ours."""

import logging
import textwrap

logger = logging.getLogger("vllm.graph_proposer")


def cause(error: Exception) -> str:
    """Returns the error's message, shortened."""
    return textwrap.shorten(str(error), 300) or type(error).__name__


def describe(error: Exception) -> str:
    """Returns the error's type and first line. Call it while handling the error, so that the debug log gets it all."""
    logger.debug("graph-proposer caught an error.", exc_info=True)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"
