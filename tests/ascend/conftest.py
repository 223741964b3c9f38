import os

import pytest

from tests.ascend.support.no_device import HAS_NPU, import_torch_npu

if HAS_NPU:  # the settings of the other tests are for a CPU
    os.environ.pop("TRITON_INTERPRET", None)
import_torch_npu()


@pytest.fixture(autouse=True)
def _healthy_device():
    yield
    if not HAS_NPU:
        from tests.ascend.support import stand_in

        stand_in.recover()
