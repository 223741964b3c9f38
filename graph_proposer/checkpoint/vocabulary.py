"""How an EAGLE head's tokens become the target's."""

import numpy as np

from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.values import array
from graph_proposer.checkpoint.weights import Stored

_EXPORT = "Export the head again with the d2t that it was trained with: d2t[i] is the target's id minus i."


def _is_padding(one: int, other: int) -> bool:
    """Sizes of one model series pad the same tokenizer differently, as Qwen's 151,936 and 152,064 do."""
    return abs(one - other) <= max(one, other) / 100


def check_vocabulary(pair: Pair, draft_size: int) -> None:
    report, own_size, target_size = pair.report, pair.head.vocab_size, pair.target.vocab_size
    d2t = pair.tensors.get("d2t")
    mapping = "mapped by d2t" if d2t else "no mapping" if pair.tensors else "mapping not read"
    summary = f"{draft_size} draft tokens for the target's {target_size}, {mapping}"
    report.fact("vocabulary", summary, draft_size=draft_size, target_size=target_size, has_d2t=d2t is not None)

    if own_size != target_size:
        message = f"The head's vocab_size is {own_size}, but the target's is {target_size}."
        if not _is_padding(own_size, target_size):
            report.fault("wrong_vocabulary", message, "Use a head that was trained for this target's tokenizer.")
        elif draft_size == target_size and report.family == "eagle3":  # its module asserts logits of vocab_size
            cure = f'Set "vocab_size" to {target_size}, and give any embed_tokens of the head as many rows.'
            report.fault("wrong_vocabulary", f"{message} vLLM needs them equal, given its draft_vocab_size.", cure)
        else:
            cure = "That is harmless if only the padding differs: no id past the target's last is drafted."
            report.warn("padded_vocabulary", message, cure)
    if not pair.tensors:
        return
    if d2t is None:
        if draft_size not in (own_size, target_size):
            message = f"The head has {draft_size} of the target's {target_size} tokens and no d2t to map them."
            report.fault("missing_d2t", f"{message} vLLM would draft the wrong tokens without a word.", _EXPORT)
    elif draft_size == target_size:
        report.fault(
            "left_over_tensors",
            "vLLM has no place for 'd2t' when the head has the target's whole vocabulary.",
            'Remove d2t and t2d, or set "draft_vocab_size" to the number of rows in lm_head.',
        )
    elif d2t.shape != (draft_size,):
        message = f"'d2t' is {list(d2t.shape)}, but draft_vocab_size is {draft_size}."
        report.fault("wrong_shape", message, 'Set "draft_vocab_size" to the number of rows in lm_head.')
    elif d2t.dtype not in ("int64", "int32", "int16", "float64", "float32"):
        report.fault("bad_d2t", f"'d2t' was saved as {d2t.dtype}, which cannot hold token ids.", _EXPORT)
    else:
        _check_d2t(pair, d2t, min(own_size, target_size))


def _check_d2t(pair: Pair, d2t: Stored, limit: int) -> None:
    report, offsets = pair.report, array(d2t).astype(np.int64)
    tokens = offsets + np.arange(len(offsets))
    t2d = pair.tensors.get("t2d")
    kept = np.flatnonzero(array(t2d)) if t2d and t2d.dtype == "bool" else np.empty(0)
    is_contradicted = len(kept) == len(tokens) and not np.array_equal(kept, np.sort(tokens))
    report.draft_tokens = frozenset(tokens.tolist())
    outside = tokens[(tokens < 0) | (tokens >= limit)]

    if is_contradicted and np.array_equal(kept, np.sort(offsets)):
        cure = "Subtract arange(len(d2t)) from it."
        report.fault("bad_d2t", "'d2t' holds the target's token ids, but vLLM reads it as offsets.", cure)
    elif len(outside):
        message = (
            f"'d2t' maps {len(outside)} draft tokens out of range, such as to {outside[0]}; ids end at {limit - 1}."
        )
        report.fault("bad_d2t", message, _EXPORT)
    elif is_contradicted:
        # vLLM reads only d2t, so the head is sound if t2d is the stale one.
        report.fault("bad_d2t", "'d2t' and 't2d' name different tokens.", _EXPORT, stops_start_up=False)
    elif (repeats := len(tokens) - len(np.unique(tokens))) > 0:
        report.warn("odd_d2t", f"'d2t' maps {repeats} draft tokens to a token that another already has.", _EXPORT)
    elif not offsets.any() and len(kept) != len(tokens):
        message = f"'d2t' is all zeros, which is right only if the head drafts the target's first {len(tokens)} tokens."
        report.warn("odd_d2t", message, _EXPORT)
