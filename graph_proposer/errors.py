"""Puts another library's error on one line, for a message of ours."""

import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("vllm.graph_proposer")


def cause(error: Exception) -> str:
    """Returns the error's message, shortened."""
    return textwrap.shorten(str(error), 300) or type(error).__name__


def describe(error: Exception) -> str:
    """Returns the error's type and first line. Call it while handling the error, so that the debug log gets it all."""
    logger.debug("graph-proposer caught an error.", exc_info=True)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"


@contextmanager
def naming_failure(what: str) -> Iterator[None]:
    """Turns an error of any class into a ValueError that starts with `what`. A command prints that as one line."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what}: {cause(error)}") from error
