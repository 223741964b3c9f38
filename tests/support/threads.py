"""A fixture for the tests of CPU kernels, which divide their work among threads."""

import pytest
import torch


@pytest.fixture(autouse=True)
def two_threads():
    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
