"""Makes vLLM's standard wheel run its CPU backend, on the extension that build.sh has put beside a copy of this file.

Python imports it at the start of every process, and so in vLLM's workers too.
"""

import ctypes
import os
import sys
from functools import cache
from importlib.util import spec_from_file_location
from pathlib import Path

FOLDER = Path(__file__).parent

# vLLM disables a Triton that has no driver, unless the list of visible devices is empty.
os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
# By default, vLLM and gloo listen on the machine's outward address, with no authentication.
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
# oneDNN may need a newer C++ library than the system's, which torch would load first.
ctypes.CDLL(FOLDER / "onednn/lib/libstdc++.so.6")


class ExtensionFinder:
    """vLLM picks one of three extensions by the CPU's instructions. build.sh has made that choice already."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("vllm._C", "vllm._C_AVX512", "vllm._C_AVX2"):
            return spec_from_file_location(name, FOLDER / "extension.so")
        return None


sys.meta_path.insert(0, ExtensionFinder)


@cache
def stand_in_for_triton():
    """A plugin of vLLM's. The runner's kernels need triton-cpu, which is not on PyPI, so the host platform's run."""
    import torch
    from vllm.v1.worker.cpu_worker import CPUWorker

    from graph_proposer.host import kernels, step, stores

    stores.install()  # or a data-parallel server would listen on every interface
    # vLLM would otherwise call kernels that only its other extensions have.
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    init_device = CPUWorker.init_device

    def init_device_with_stand_ins(worker):
        kernels.install()
        step.install()
        init_device(worker)

    CPUWorker.init_device = init_device_with_stand_ins
