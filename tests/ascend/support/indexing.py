"""Refuses the indexing that CANN does at a hidden cost, if graph-proposer is what asks for it.

The rules are those of aclnn_index.cpp and aclnn_index_put_impl.cpp in CANN's ops-nn, for A2 and A3. Tests, and the CPU
kernels that stand in for operators, may index as they like.
"""

import sys
from functools import partial

import torch

from tests.ascend.support.kernels import LimitError

aten = torch.ops.aten
BLOCK_SIZE = 128
MOST_INT64_WRITES = 100
_READS = aten.index.Tensor, aten.index_select.default, aten.gather.default
_WRITES = aten.index_put_.default, aten.index_copy_.default, aten.index_fill_.int_Scalar, aten.scatter_.src
# Every call passes this dispatch key, whatever the modes and whether or not gradients are on.
_KEY = torch._C.DispatchKey.BackendSelect
_AFTER_KEY = torch._C._dispatch_keyset_full_after(_KEY)
_library = torch.library.Library("aten", "IMPL")


def _is_strided_cache(tensor):
    return tensor.dim() >= 3 and tensor.shape[1] == BLOCK_SIZE and not tensor.is_contiguous()


def _caller_is_ours():
    frame = sys._getframe()
    while True:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        only_passes_it_on = module == __name__ or module.startswith("torch.") or function.startswith("__torch_")
        if not only_passes_it_on:
            return module.startswith("graph_proposer.")
        frame = frame.f_back


def _checked(operator, keys, tensor, *args, **kwargs):
    if _is_strided_cache(tensor) and _caller_is_ours():
        raise LimitError("indexing a strided cache copies all of it")
    if operator is aten.index_put_.default and tensor.dtype == torch.int64:
        count = max(index.numel() for index in args[0] if index is not None)
        if count > MOST_INT64_WRITES and _caller_is_ours():
            raise LimitError(f"an int64 write to over {MOST_INT64_WRITES} places runs on the AI CPU")
    return operator.redispatch(keys & _AFTER_KEY, tensor, *args, **kwargs)


def install():
    for operator in (*_READS, *_WRITES):
        _library.impl(operator, partial(_checked, operator), _KEY.name, with_keyset=True)
