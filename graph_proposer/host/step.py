"""Keeps Triton's interpreter out of a greedy engine step, with or without speculation."""

from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from itertools import pairwise
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch
from vllm.triton_utils.dispatcher import register_kernels

from graph_proposer.host.numpy_kernel import NumpyKernel

_RUNNER = "vllm.v1.worker.gpu"
_ON_NUMPY = (
    "buffer_utils._apply_write_kernel",
    "block_table._gather_block_tables_kernel",
    "block_table._compute_slot_mappings_kernel",
    "input_batch._prepare_prefill_inputs_kernel",
    "input_batch._prepare_pos_seq_lens_kernel",
    "input_batch._combine_sampled_and_draft_tokens_kernel",
    "input_batch._expand_idx_mapping_kernel",
    "input_batch._get_num_sampled_and_rejected_kernel",
    "input_batch._post_update_kernel",
    "spec_decode.ngram.speculator._ngram_scan_kernel",
    "spec_decode.ngram.speculator._ngram_finalize_kernel",
    "spec_decode.suffix.speculator._suffix_local_scan_kernel",
    "spec_decode.suffix.speculator._suffix_finalize_kernel",
    "spec_decode.rejection_sampler._gather_draft_sampled_kernel",
    "spec_decode.target_dependent_ar.speculator._prepare_prefill_inputs_kernel",
    "spec_decode.target_dependent_ar.speculator._prepare_decode_inputs_kernel",
    "spec_decode.target_dependent_ar.speculator._update_draft_inputs_kernel",
)


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(logits.float().numpy().argmax(-1))  # numpy's is vectorized, and torch's is not


def _sample(call: SimpleNamespace) -> Any:
    """Returns what `gumbel_sample` would, if every request is greedy."""
    # A draft's call may be part of a graph, which cannot branch on a temperature.
    if call.is_drafting or call.bias is not None or call.temperature[call.expanded_idx_mapping].any():
        return None
    return _argmax(call.logits)


def _verify(call: SimpleNamespace) -> Any:
    """Returns what `rejection_sample` would, if every request is greedy: the tokens of each, and how many they are."""
    if call.synthetic_conditional_rates is not None or call.fly_window_size or call.temperature[call.idx_mapping].any():
        return None
    best = _argmax(call.target_logits).tolist()
    drafts = call.draft_sampled[1:].tolist()  # the draft that each row of logits verifies
    rows = []
    counts = []
    for start, end in pairwise(call.cu_num_logits.tolist()):
        # The last token is the target's own choice: in place of the first wrong draft, or after all of them.
        last = next((i for i in range(start, end - 1) if best[i] != drafts[i]), end - 1)
        counts.append(last + 1 - start)
        rows.append(best[start : last + 1] + [0] * (call.num_speculative_steps + 1 - counts[-1]))
    return torch.tensor(rows), torch.tensor(counts, dtype=torch.int32)


def _with_shortcut(shortcut: Callable[[SimpleNamespace], Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """`shortcut` gets the arguments by name, and returns None to leave the call to `stock`."""
    parameters = signature(stock)

    def run(*args: Any, **kwargs: Any) -> Any:
        bound = parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        result = shortcut(SimpleNamespace(**bound.arguments))
        return stock(*args, **kwargs) if result is None else result

    return run


@cache  # a process may start several engines
def install() -> dict[str, tuple[Any, Any]]:
    """Returns each of vLLM's kernels and its replacement, by name, so that a test can compare them."""
    replacers: dict[str, Callable[[Any], Any]] = dict.fromkeys(_ON_NUMPY, NumpyKernel)
    replacers["sample.gumbel.gumbel_sample"] = partial(_with_shortcut, _sample)
    replacers["spec_decode.rejection_sampler_utils.rejection_sample"] = partial(_with_shortcut, _verify)
    stock = {name: resolve_name(f"{_RUNNER}.{name}") for name in replacers}
    pairs = {f"{_RUNNER}.{name}": (stock[name], replace(stock[name])) for name, replace in replacers.items()}
    register_kernels({name: ours for name, (_, ours) in pairs.items()})
    return pairs
