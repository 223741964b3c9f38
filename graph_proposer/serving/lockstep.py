"""Lets a check fail on one tensor-parallel rank without leaving the others inside a collective.

The rank that fails goes on to its next vote. So the others vote before each collective, and hear of it there.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes
from vllm.distributed import get_tp_group

from graph_proposer.selfcheck.graphs import FailedElsewhere
from graph_proposer.serving.borrow import on_any_rank

# Below the operators that a graph records, so no vote is ever replayed.
_COLLECTIVES = "_all_reduce_out_place", "_all_gather_out_place", "_reduce_scatter_out_place"


@contextmanager
def in_lockstep() -> Iterator[None]:
    group, heard = get_tp_group(), False

    def after_a_vote(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal heard
        if not torch.compiler.is_compiling():
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                heard = heard or on_any_rank(False)
            if heard:
                raise FailedElsewhere
        return collective(*args, **kwargs)

    try:
        with ExitStack() as stack:
            for name in _COLLECTIVES if group.world_size > 1 else ():
                stack.enter_context(patch.object(group, name, partial(after_a_vote, getattr(group, name))))
            yield
    except Exception:
        if heard:  # on the way out, a compiler or a broken capture may have raised something else
            raise FailedElsewhere from None
        raise
