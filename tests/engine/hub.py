"""A mirror of the Hugging Face Hub that vLLM reads too."""

import huggingface_hub
import pytest

from tests.support.hub import serve_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from vllm.transformers_utils import repo_utils

    with serve_hub(tmp_path) as hub:
        monkeypatch.setattr(repo_utils.hf_api(), "endpoint", huggingface_hub.constants.ENDPOINT)
        repo_utils.list_repo_files.cache_clear()
        yield hub
