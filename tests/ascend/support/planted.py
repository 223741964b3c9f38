"""Changes to make in an engine's process before it starts."""

import os
from dataclasses import replace
from unittest import mock

import torch

from graph_proposer.round.attention.fused_tail import FusedTail
from tests.ascend.support import kernels


def failing_torchair():
    target = "graph_proposer.capture.torchair_backend.TorchairBackend._compile"
    mock.patch(target, side_effect=RuntimeError("planted")).start()


def stock_may_capture():
    """Stock reads host tensors while it captures, and on the stand-in those look like the device's."""
    from graph_proposer.engine.stock_graphs import VllmGraphs
    from tests.ascend.support import stand_in

    VllmGraphs.capture = mock.patch.object(stand_in.state, "refuses_host_reads", False)(VllmGraphs.capture)


def file_transfer():
    """vllm-ascend's own transports need a device."""
    import tests.engine.transfer  # noqa: F401


def wrong_tail_kernel():
    """It forgets the earlier drafted positions."""
    attend = FusedTail.attend
    FusedTail.attend = lambda self, *args: attend(self._replace(num_earlier=0), *args)


def wrong_split_in_tnd():
    """The kernel that shares a context among cores leaves the log-sum-exp unwritten."""
    kernels.after_split["TND"] = torch.Tensor.zero_


def qwen3_on_fa3():
    """As on an A3."""
    from vllm_ascend import platform

    profile = platform.get_current_hardware_profile()
    models = profile.flash_attn_npu_3_models | {platform.FlashAttentionNpu3Model.QWEN3}
    platform.get_current_hardware_profile = lambda: replace(profile, flash_attn_npu_3_models=models)


def lengths_on_the_device():
    """As beside MiniMax-M3 on the 950, whose runner stops telling the host of rejections."""
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner

    NPUModelRunner._can_skip_spec_cpu_length_sync = lambda self: True


def minimax_without_cann():
    from tests.ascend.support import minimax

    minimax.without_cann_kernels()


def vocabulary_of_qwen3_5():
    """The tiny vocabulary is scanned in as many parts as Qwen3.5's 248,320 tokens are."""
    from graph_proposer.round.operators import fused
    from tests.ascend.support.engine import VOCAB

    fused.LOGITS_IN_A_PART = fused.LOGITS_IN_A_PART * VOCAB // 248_320


def eager_pieces():
    """Lets an engine keep a piecewise mode, which otherwise needs CANN's compiler. Stock's pieces then run eagerly."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
    CudaGraphManager.run_pw_graph = lambda self, model, model_inputs: model(**model_inputs)
