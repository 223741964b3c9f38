"""Every reason that graph-proposer gives for not drafting in its own graph. The manual's tables are made from these."""

from enum import Enum
from typing import TypeVar


class Reason(Enum):
    """`label` is what a metric and the log show, and `sentence` tells an operator what it means or what to do."""

    def __init__(self, label: str, sentence: str) -> None:
        self.label = label
        self.sentence = sentence


class HandOver(Reason):
    """Why vLLM's stock speculator drafts for a whole run. A label ends the words "graph-proposer does not serve"."""

    # These follow from the settings.
    OTHER_SPECULATOR = (
        "drafts that need {speculator}",
        "vLLM has a special speculator for it, as for DFlash2. An MTP head of several modules is served at k = 1.",
    )
    UNKNOWN_DEVICE = "this kind of device", 'We have no graphs for it. `"backend": "eager"` runs our round there.'
    WATERMARKING = "watermarking", "The watermark is applied by stock's sampler."
    CONTEXT_PARALLELISM = "context parallelism", "Use tensor parallelism to get our graph."
    PIPELINE_PARALLELISM = "pipeline parallelism", "Use tensor parallelism to get our graph."
    MICRO_BATCHING = "micro-batching", "Drop `--enable-dbo` and `--ubatch-size` to get our graph."
    SYMMETRIC_MEMORY = "NCCL symmetric memory", "Unset `VLLM_USE_NCCL_SYMM_MEM` to get our graph."
    RANKS_MAY_DISAGREE = (
        "this draft on data-parallel ranks that may not agree on a round's size",
        "Elastic or fault-tolerant ranks need a dense head. KV consumers with expert parallelism need a head, and not "
        "a stand-alone draft.",
    )
    LORA = "LoRA", "The round does not run beside LoRA adapters."
    LATENT_ATTENTION = "latent attention (MLA)", "The round has plain and grouped-query attention only."
    CONTEXT_ONLY = "prefill_context_kv_only", "Such an engine only stores a block draft's context for another."
    NO_VERIFICATION = "prefill_skip_draft_verification", "Such an engine only fills the draft's cache for another."
    OTHER_DTYPE = (
        "a draft in another dtype than the target",
        "vLLM 0.36 keeps a block draft in bfloat16 beside a float16 target. Use `--dtype bfloat16` to get our graph.",
    )
    DRAFT_TOPK = "dspark_draft_topk", "Leave that setting out to get our graph."
    ASCEND_310P = "the Ascend 310P", "That chip lacks the operators that the round needs."
    CPU_WITHOUT_AVX2 = "a CPU without AVX2", "On vLLM's CPU backend, our kernels are made for x86-64 with AVX2 or more."

    # These follow from the draft's layers.
    ARCHITECTURE = "this draft architecture", "No family of ours has the maths of this draft."
    MOVING_EXPERTS = (
        "experts that are rebalanced",
        'The round does not report their load. Set `"draft_enable_eplb": false` to get our graph.',
    )
    ATTENTION = (
        "this kind of attention",
        "The draft has sinks, a soft cap, a scale of its own, a shared cache, or values of another size than its keys.",
    )
    SHORT_SLIDING_WINDOW = "a sliding window below 2k + 2", "Lower k to get our graph."
    ROTARY_EMBEDDING = (
        "this kind of rotary embedding",
        "Its angles change as a text grows. For dynamic RoPE, keep `--max-model-len` within the trained length.",
    )
    ACTIVATION = "an activation other than SiLU", "The round's MLP computes only SiLU."
    LAYER_SCALES = "layer scales", "The draft scales its layers' outputs, and the round cannot."
    LOGIT_SCALE = "a logit scale that is not positive", "The round picks the largest logit before any scale."
    QUANTIZED_CACHE = (
        "a quantized KV cache",
        "Give the draft a cache in the model's dtype to get our graph. On the Ascend 950, `mxfp8` is served too.",
    )
    NORM_BIAS = "norms with a bias", "On Ascend, some quantized checkpoints add one, and the round's norms have none."
    FINE_GRAINED = (
        "fine-grained tensor parallelism",
        "On Ascend, leave the draft's layers out of `finegrained_tp_config` to get our graph.",
    )
    WHOLE_VOCABULARY = (
        "a vocabulary that is not split by tensor parallelism",
        "On Ascend, the round needs the embedding and the output layer split over all ranks.",
    )
    LAYERWISE_CONNECTOR = (
        "a draft of several layers with a KV connector that loads by layer",
        "On Ascend, turn off the connector's layer-wise mode, such as `use_layerwise`, to get our graph.",
    )
    NO_CPU_KERNELS = (
        "vLLM's CPU backend where our kernels cannot be built",
        "The log line before gives the cause. Install a `g++` that has C++20 and OpenMP.",
    )

    # These follow from the KV cache.
    CACHE_LAYOUT = (
        "this KV cache layout",
        "Choose another attention backend. On Ascend the log line before gives the cause, and a `window` may help.",
    )
    OTHER_RANKS_CACHE = "another rank's KV cache", "That rank's log has the reason."


class NoGraphs(Reason):
    """Why our round drafts, but eagerly."""

    ENFORCE_EAGER = "enforce_eager", "`--enforce-eager` turns off all graphs."
    DRAFT_ENFORCE_EAGER = "enforce_eager in --speculative-config", "That setting turns off the draft's graphs."
    CUDAGRAPH_MODE = "cudagraph_mode NONE", "That setting turns off all graphs."
    EAGER_BACKEND = "the eager backend", 'The option `"backend": "eager"` turns off the draft\'s graphs.'
    NOT_CAPTURED = "not_captured", "vLLM captured no graph for the target, and so none for the draft. Its log says why."


class NoControls(Reason):
    """Why stock's graphs are not proven by control rounds, under a hand-over."""

    TURNED_OFF = "control_rounds", "That option is set to false."
    CHANGING_RANKS = (
        "elastic or fault-tolerant ranks",
        "A rank that joins or recovers would lose count of the rounds, and might run eagerly while its peers replay.",
    )
    NEEDS_GRAPHS = (
        "fine-grained tensor parallelism of projections or MLPs",
        "vllm-ascend supports that only in graphs.",
    )
    NO_FULL_GRAPHS = "cudagraph_mode PIECEWISE", "Stock has only full graphs for a block draft, so it drafts eagerly."
    ONLY_PREFILLS = "an engine that only prefills", "It verifies no drafts, so there is nothing to compare."


class Failure(Reason):
    """Why a part was given up for a slower one. Each is a step down."""

    OUT_OF_MEMORY = (
        "out_of_memory",
        "A graph did not fit in the device's memory or streams. List fewer `buckets`, or lower "
        "`--gpu-memory-utilization`.",
    )
    GRAPH = "graph", "A graph could not be captured, or differs from the eager round. Try another `backend`."
    READER = "reader", "The device's attention kernel failed its check, so the next one reads the cache."
    KERNELS = (
        "kernels",
        "The device's kernels are missing or failed their check. Install what the log names, or drop `quantization`.",
    )
    SELF_CHECK = (
        "self_check",
        "The round differs from vLLM's draft module, or that module overflows, so stock drafts. For an overflow, serve "
        "with `--dtype bfloat16`.",
    )
    UNSUPPORTED_DRAFT = "unsupported_draft", '`torchair` cannot hold this draft, so `acl` does. Set `"backend": "acl"`.'
    AUDIT = "audit", "A graph or our round drafted wrongly on live traffic, and was retired. Please report it."


class Fallback(Reason):
    """Why one step did eager work."""

    NO_GRAPHS = "no_graphs", "There is no graph at all. The `reason` of `graph_proposer_backend` says why."
    OVERSIZE_BATCH = "oversize_batch", "The batch had more requests than any graph holds. Add a larger bucket."
    PREFILL = "prefill", "Prompts were written to the draft's cache eagerly. The round still ran as a graph."
    CHUNKED_PREFILL = "chunked_prefill", "Part of a long prompt was written to the draft's cache eagerly."
    MIXED_BATCH = "mixed_batch", "The step held prompts beside decodes. On data-parallel ranks, stock may draft it."
    NO_DRAFTS = "no_drafts", "The step wanted no drafts, so only the draft's cache was written."
    MULTIMODAL = "multimodal", "The step held image or audio embeddings, so stock drafted it."


ReasonT = TypeVar("ReasonT", bound=Reason)


def first_match(rows: dict[ReasonT, object]) -> ReasonT | None:
    """Returns the first reason whose condition holds."""
    return next((reason for reason, matches in rows.items() if matches), None)
