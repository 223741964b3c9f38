"""Looks into a head, or perturbs it, while it runs eagerly. The maths is not touched, and nothing stays behind."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.head import Head
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.rounding import Perturb
from graph_proposer.swap import swapped

Stage = tuple[str, int]  # what a tensor is, and its layer


def _wrap(stack: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the method, and then its arguments."""
    stack.enter_context(swapped(owner, name, partial(wrapper, getattr(owner, name))))


@contextmanager
def hooked(head: Head[HeadWeights]) -> Iterator[dict[Stage, list[Tensor]]]:
    """Each stage's tensor [num_reqs, length, ...] in each step."""
    seen: dict[Stage, list[Tensor]] = defaultdict(list)

    def project(layer: int, method: Callable[..., Any], *args: Any) -> Any:
        result = method(*args)
        for name, tensor in zip(("queries", "keys", "values"), result, strict=False):
            seen[name, layer].append(tensor.clone())
        return result

    def after_attention(layer: int, method: Callable[..., Any], attended: Tensor, *args: Any) -> Any:
        seen["attention", layer].append(attended.clone())
        with ExitStack() as stack:
            _wrap(stack, head.operators, "add_rms_norm", partial(result_of, ("the MLP's input", layer), 0))
            return method(attended, *args)

    def result_of(stage: Stage, index: int, method: Callable[..., Any], *args: Any) -> Any:
        result = method(*args)
        seen[stage].append(result[index].clone())
        return result

    with ExitStack() as stack:
        for layer, block in enumerate(head.layers):
            _wrap(stack, block.qkv, "project", partial(project, layer))
            _wrap(stack, block, "after_attention", partial(after_attention, layer))
        _wrap(stack, head, "leave", partial(result_of, ("the next step's input", len(head.layers) - 1), 1))
        yield seen


def perturbed_runs(head: Head[HeadWeights], run: Callable[[], RoundOutputs], count: int) -> list[RoundOutputs]:
    """Each is held to the drafts of a plain run, so that all its steps can be compared with that one's."""
    perturb, picker = Perturb(head.weights.cos_sin.dtype), "sampler" if head.sampler else "pick"
    drafts: list[Tensor] = []

    def noting(method: Callable[..., Tensor], *args: Any) -> Tensor:
        drafts.append(method(*args))
        return drafts[-1]

    def perturbed(method: Callable[..., Any], *args: Any) -> Any:
        return perturb(method(*args))

    def perturbed_run() -> RoundOutputs:
        remaining = iter(drafts)
        with ExitStack() as stack:
            _wrap(stack, head, picker, lambda *_: next(remaining))
            for owner, name in (head, "combine"), (head, "enter"), (head.operators, "add_rms_norm"):
                _wrap(stack, owner, name, perturbed)
            _wrap(stack, head.operators, "swiglu", lambda method, x: perturb(method(perturb(x))))
            for block in head.layers:
                _wrap(stack, block.qkv, "project", perturbed)
                _wrap(stack, block, "after_attention", lambda method, x, *rest: perturb(method(perturb(x), *rest)))
            return run()

    with ExitStack() as stack:
        _wrap(stack, head, picker, noting)
        run()
    return [perturbed_run() for _ in range(count)]
