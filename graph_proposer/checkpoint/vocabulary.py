"""A head's embedding and output layer, and how its tokens become the target's."""

import numpy as np

from graph_proposer.checkpoint.inventory import holds
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.values import array
from graph_proposer.checkpoint.weights import Stored

_EXPORT = "Export the head again with the d2t that it was trained with: d2t[i] is the target's id minus i."


def _is_padding(one: int, other: int) -> bool:
    """Sizes of one model series pad the same tokenizer differently, as Qwen's 151,936 and 152,064 do."""
    return abs(one - other) <= max(one, other) / 100


def check_sharing(pair: Pair, draft_size: int) -> None:
    """A head that lacks one of the two layers takes the target's, which must then have the right shape."""
    if not pair.tensors:
        return
    head, target = pair.head, pair.target
    pair.describe_sharing(own_embedding=holds(pair.tensors, "embed_tokens"), own_lm_head=holds(pair.tensors, "lm_head"))
    # A head that is for another target altogether has been told so already.
    is_narrowed = head.hidden_size != head.get("target_hidden_size", head.hidden_size)
    for name, rows in (("embed_tokens", head.vocab_size), ("lm_head", draft_size)):
        if not holds(pair.tensors, name) and (is_narrowed or rows not in (head.vocab_size, target.vocab_size)):
            pair.report.add(
                Finding.CANNOT_SHARE,
                f"The head has no {name}, and needs one of {[rows, head.hidden_size]}, but the target's is "
                f"{[target.vocab_size, target.hidden_size]}.",
                f"Export the head again with its own {name}.weight.",
            )


def check_vocabulary(pair: Pair, draft_size: int, *, asserts_width: bool = False) -> None:
    """`asserts_width` says that vLLM's module asserts logits as wide as the head's vocab_size, unless it has d2t."""
    report = pair.report
    own_size, target_size = pair.head.vocab_size, pair.target.vocab_size
    d2t = pair.tensors.get("d2t")
    mapping = "mapped by d2t" if d2t else "no mapping" if pair.tensors else "mapping not read"
    summary = f"{draft_size} draft tokens for the target's {target_size}, {mapping}"
    report.fact("vocabulary", summary, draft_size=draft_size, target_size=target_size, has_d2t=d2t is not None)

    if own_size != target_size:
        message = f"The head's vocab_size is {own_size}, but the target's is {target_size}."
        if not _is_padding(own_size, target_size):
            report.add(
                Finding.WRONG_VOCABULARY,
                message,
                'Use a head that was trained for this target, as "model" in --speculative-config.',
            )
        elif draft_size == target_size and asserts_width:
            cure = f'Set "vocab_size" to {target_size}, and give any embed_tokens of the head as many rows.'
            report.add(Finding.WRONG_VOCABULARY, f"{message} vLLM needs them equal, given its draft_vocab_size.", cure)
        else:
            cure = "That is harmless if only the padding differs: no id past the target's last is drafted."
            report.add(Finding.PADDED_VOCABULARY, message, cure)
    if not pair.tensors:
        return
    if d2t is None:
        if draft_size not in (own_size, target_size):
            message = f"The head has {draft_size} of the target's {target_size} tokens and no d2t to map them."
            report.add(Finding.MISSING_D2T, f"{message} vLLM would draft the wrong tokens without a word.", _EXPORT)
    elif draft_size == target_size:
        report.add(
            Finding.LEFT_OVER_TENSORS,
            "vLLM has no place for 'd2t' when the head has the target's whole vocabulary.",
            'Remove d2t and t2d, or set "draft_vocab_size" to the number of rows in lm_head.',
        )
    elif d2t.shape != (draft_size,):
        message = f"'d2t' is {list(d2t.shape)}, but draft_vocab_size is {draft_size}."
        report.add(Finding.WRONG_SHAPE, message, 'Set "draft_vocab_size" to the number of rows in lm_head.')
    elif d2t.dtype not in ("int64", "int32", "int16", "float64", "float32"):
        report.add(Finding.BAD_D2T, f"'d2t' was saved as {d2t.dtype}, which cannot hold token ids.", _EXPORT)
    else:
        _check_d2t(pair, d2t, min(own_size, target_size))


def _check_d2t(pair: Pair, d2t: Stored, limit: int) -> None:
    report = pair.report
    offsets = array(d2t).astype(np.int64)
    tokens = offsets + np.arange(len(offsets))
    t2d = pair.tensors.get("t2d")
    kept = np.flatnonzero(array(t2d)) if t2d and t2d.dtype == "bool" else np.empty(0)
    is_contradicted = len(kept) == len(tokens) and not np.array_equal(kept, np.sort(tokens))
    report.draft_tokens = frozenset(tokens.tolist())
    outside = tokens[(tokens < 0) | (tokens >= limit)]

    if is_contradicted and np.array_equal(kept, np.sort(offsets)):
        cure = "Subtract arange(len(d2t)) from it."
        report.add(Finding.BAD_D2T, "'d2t' holds the target's token ids, but vLLM reads it as offsets.", cure)
    elif len(outside):
        message = (
            f"'d2t' maps {len(outside)} draft tokens out of range, such as to {outside[0]}; ids end at {limit - 1}."
        )
        report.add(Finding.BAD_D2T, message, _EXPORT)
    elif is_contradicted:
        report.add(Finding.D2T_AGAINST_T2D, "'d2t' and 't2d' name different tokens.", _EXPORT)
    elif (repeats := len(tokens) - len(np.unique(tokens))) > 0:
        report.add(Finding.ODD_D2T, f"'d2t' maps {repeats} draft tokens to a token that another already has.", _EXPORT)
    elif not offsets.any() and len(kept) != len(tokens):
        message = f"'d2t' is all zeros, which is right only if the head drafts the target's first {len(tokens)} tokens."
        report.add(Finding.ODD_D2T, message, _EXPORT)
