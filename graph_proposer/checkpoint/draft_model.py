"""Stand-alone draft models: ordinary language models that share only the target's tokenizer."""

from graph_proposer.checkpoint.layout import compare, dense_layer, holds, linear, norms
from graph_proposer.checkpoint.pair import Pair

_LAYER_KINDS = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}


def check_draft_model(pair: Pair) -> None:
    head, report = pair.head, pair.report
    size, target_size = head.vocab_size, pair.target.vocab_size
    kind = _LAYER_KINDS.get(head.architecture)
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
    pair.describe_rope(shares_positions=False)
    pair.describe_memory(pair.tensors, head.num_layers)
    if kind is None or not pair.tensors:
        return

    layout = linear("model.embed_tokens", size, head.hidden_size) | norms("model.", ["norm"], head.hidden_size)
    if holds(pair.tensors, "lm_head") or not head.get("tie_word_embeddings"):
        layout |= linear("lm_head", size, head.hidden_size)
    for index in range(head.num_layers):
        layout |= dense_layer(f"model.layers.{index}.", head, kind)
    compare(report, layout, pair.tensors, quantized=pair.quantized)
