"""vLLM's tensor-parallel group as a RankGroup."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from vllm.distributed import get_tp_group

from graph_proposer.ranks import ALONE, FailedElsewhere, RankGroup
from graph_proposer.swap import swapped

# Below the operators that a graph records, so no vote is ever replayed.
_COLLECTIVES = "_all_reduce_out_place", "_all_gather_out_place", "_reduce_scatter_out_place"


def tensor_parallel_ranks() -> RankGroup:
    group = get_tp_group()
    if group.world_size == 1:
        return ALONE
    vote, lockstep = partial(_on_any_rank, group), partial(_in_lockstep, group)
    return RankGroup(group.rank_in_group, group.world_size, group.all_reduce, vote, lockstep)


def _on_any_rank(group: Any, condition: bool) -> bool:
    votes = torch.tensor([int(condition)], device="cpu")  # over the host's group: the device may have no stream left
    torch.distributed.all_reduce(votes, group=group.cpu_group)
    return bool(votes)


@contextmanager
def _in_lockstep(group: Any) -> Iterator[None]:
    """Lets a check fail on one rank without leaving the others inside a collective.

    The rank that fails goes on to its next vote. So the others vote before each collective, and hear of it there.
    vLLM's own layers call these collectives too, which is why they are swapped on the group.
    """
    heard = False

    def after_a_vote(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal heard
        if not torch.compiler.is_compiling():
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                heard = heard or _on_any_rank(group, False)
            if heard:
                raise FailedElsewhere
        return collective(*args, **kwargs)

    try:
        with ExitStack() as stack:
            for name in _COLLECTIVES:
                stack.enter_context(swapped(group, name, partial(after_a_vote, getattr(group, name))))
            yield
    except Exception:
        if heard:  # on the way out, a compiler or a broken capture may have raised something else
            raise FailedElsewhere from None
        raise
