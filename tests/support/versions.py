"""For tests of what only the newer of the supported vLLM releases has."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def vllm_is_at_least(release):
    return Version(version("vllm")).release >= Version(release).release


def needs_vllm(release):
    return pytest.mark.skipif(not vllm_is_at_least(release), reason=f"new in vLLM {release}")
