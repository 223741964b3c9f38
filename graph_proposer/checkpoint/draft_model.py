"""Stand-alone draft models: ordinary language models that share only the target's tokenizer."""

from tokenizers import Tokenizer

from graph_proposer.checkpoint.layout import compare, dense_layer, holds, linear, norms
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.source import Source

LAYER_KINDS = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}


def check_draft_model(pair: Pair) -> None:
    head, report = pair.head, pair.report
    size, target_size = head.vocab_size, pair.target.vocab_size
    kind = LAYER_KINDS.get(head.architecture)
    if kind is None:
        pair.unknown_architecture(head.architecture)
    pair.describe_sharing(own_embedding=True, own_lm_head=True)
    summary = f"{size} draft tokens for the target's {target_size}, no mapping"
    report.fact("vocabulary", summary, draft_size=size, target_size=target_size, has_d2t=False)
    if size != target_size:
        report.fault(
            "wrong_vocabulary",
            f"The draft's vocab_size is {size}, but the target's is {target_size}, and vLLM needs them equal.",
            "Use a draft with the target's tokenizer. If only the padding differs, resize the draft's embeddings.",
        )
    else:
        _check_tokenizers(pair)
    pair.describe_rope(shares_positions=False)
    pair.describe_memory(pair.tensors, head.num_layers)
    if kind is None or not pair.tensors:
        return

    layout = linear("model.embed_tokens", size, head.hidden_size) | norms("model.", ["norm"], head.hidden_size)
    if holds(pair.tensors, "lm_head") or not head.get("tie_word_embeddings"):
        layout |= linear("lm_head", size, head.hidden_size)
    for index in range(head.num_layers):
        layout |= dense_layer(f"model.layers.{index}.", head, kind)
    compare(pair, layout, pair.tensors)


def _tokens(files: Source | None) -> dict[int, str]:
    """Without the added tokens, which a fine-tuned model is free to rename."""
    if files is None:
        return {}
    try:
        tokenizer = Tokenizer.from_file(str(files.download("tokenizer.json")))
    except Exception:  # a draft needs no tokenizer, and the library raises no class of its own
        return {}
    added = tokenizer.get_added_tokens_decoder()
    return {index: token for token, index in tokenizer.get_vocab().items() if index not in added}


def _check_tokenizers(pair: Pair) -> None:
    own = _tokens(pair.head_files)
    targets = _tokens(pair.tokenizer_files) if own else {}
    shared = own.keys() & targets.keys()
    differing = [index for index in shared if own[index] != targets[index]]
    if len(differing) > len(shared) / 100:
        index = min(differing)
        pair.report.fault(
            "wrong_vocabulary",
            f"{len(differing)} ids mean other tokens to the draft than to the target: {index} is {own[index]!r} to "
            f"the draft and {targets[index]!r} to the target.",
            "Use a draft with the target's tokenizer.",
        )
