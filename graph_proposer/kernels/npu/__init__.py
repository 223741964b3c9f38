"""Triton kernels for Ascend's vector cores, where torch_npu has no operator for the job.

They import Triton alone, so that Huawei's compiler can be given them without torch. All follow what that compiler
needs:

- Each core runs one program, which loops over the items of work.
- Masks are prefixes, which become shorter copies.
- No vector is int64.
- Tiles fit the core's buffer of 192 KiB.

Sizes that vary with the batch are not specialized, so nothing compiles after start-up.
"""
