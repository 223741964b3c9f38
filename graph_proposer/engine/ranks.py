"""vLLM's process groups as RankGroups."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import _disable_current_modes
from vllm.distributed import get_dp_group, get_pcp_group, get_tp_group

from graph_proposer.engine.patches import Patch
from graph_proposer.round.ranks import ALONE, FailedElsewhere, RankGroup

# Below the operators that a graph records, so no vote is ever replayed.
_COLLECTIVES = Patch.ALL_REDUCE, Patch.ALL_GATHER, Patch.REDUCE_SCATTER
_before_a_collective: ContextVar[Callable[[], None]] = ContextVar("before_a_collective", default=lambda: None)


def tensor_parallel_ranks() -> RankGroup:
    group = get_tp_group()
    if group.world_size == 1:
        return ALONE
    vote = partial(_on_any_rank, group)
    return RankGroup(group.rank_in_group, group.world_size, group.all_reduce, vote, sum_in_place=_sum_in_place)


def peers_of(ranks: RankGroup, speculator: Any, *, across_data_parallel: bool) -> RankGroup:
    """Returns the ranks that are checked together. Its sums stay those of `ranks`."""
    if ranks.size == 1 and not across_data_parallel:
        return ranks

    def vote(condition: bool) -> bool:
        in_this_engine = ranks.any(condition)
        return _on_any_rank(get_dp_group(), in_this_engine) if across_data_parallel else in_this_engine

    def collectives() -> list[tuple[object, Patch]]:
        # Each platform exchanges tokens in its own way, but always inside a layer of experts.
        layers = (module for module in speculator.model.modules() if hasattr(module, "experts"))
        return [*_collectives(), *((layer, Patch.EXPERTS) for layer in layers)]

    return replace(ranks, any=vote, in_lockstep=partial(_in_lockstep, vote, collectives))


def sum_on_hosts(values: NDArray[np.int64], *, across_data_parallel: bool) -> NDArray[np.int64]:
    """Returns the sum over the ranks of this pipeline stage, with or without those of other data-parallel engines."""
    total = torch.from_numpy(values.copy())
    groups = [get_tp_group(), get_pcp_group()]
    for group in [*groups, get_dp_group()] if across_data_parallel else groups:
        group.cpu_all_reduce_(total)
    return total.numpy()


def _sum_in_place(x: torch.Tensor) -> torch.Tensor:
    """This is the call that vllm-ascend's all-reduce makes on its copy. A deep sleep replaces the device's group."""
    _before_a_collective.get()()
    torch.distributed.all_reduce(x, group=get_tp_group().device_group)
    return x


def _collectives() -> list[tuple[object, Patch]]:
    group = get_tp_group()
    return [(group, method) for method in _COLLECTIVES] if group.world_size > 1 else []


def _on_any_rank(group: Any, condition: bool) -> bool:
    votes = torch.tensor([int(condition)], device="cpu")  # over the host's group: the device may have no stream left
    torch.distributed.all_reduce(votes, group=group.cpu_group)
    return bool(votes)


@contextmanager
def _in_lockstep(
    vote: Callable[[bool], bool], collectives: Callable[[], Iterable[tuple[object, Patch]]]
) -> Iterator[None]:
    """Lets a check fail on one rank without leaving the others inside a collective.

    The rank that fails goes on to its next vote. So the others vote before each collective, and hear of it there.
    vLLM's own layers call these collectives too, which is why they are swapped where they are defined.
    """
    heard = False

    def listen() -> None:
        nonlocal heard
        if not torch.compiler.is_compiling():
            with _disable_current_modes(), torch._C.DisableTorchFunction():  # noqa: SLF001
                heard = heard or vote(False)
            if heard:
                raise FailedElsewhere

    def after_a_vote(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        listen()
        return collective(*args, **kwargs)

    try:
        with ExitStack() as stack:
            stack.callback(_before_a_collective.reset, _before_a_collective.set(listen))
            for owner, method in collectives():
                stack.enter_context(method.wrapping(after_a_vote, owner))
            yield
    except Exception:
        if heard:  # on the way out, a compiler or a broken capture may have raised something else
            raise FailedElsewhere from None
        raise
