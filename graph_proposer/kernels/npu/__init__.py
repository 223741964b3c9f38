"""Triton kernels for Ascend's vector cores, where torch_npu has no operator for the job.

They import Triton alone, so that Huawei's compiler can be given them without torch. All follow what that compiler
needs: one program a core, which loops over the items; masks that are prefixes, which become shorter copies; no int64
vectors; and tiles that fit the core's 192 KiB buffer. Sizes that vary with the batch are not specialized, so nothing
compiles after start-up.
"""
