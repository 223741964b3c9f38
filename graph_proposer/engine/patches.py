"""All that graph-proposer changes in vLLM, or reads there under a private name.

`engine/` does so only through these rows. A test holds each row to each supported version, so a name that vLLM drops
fails there and not on a server. The manual's table is made from the rows too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import wraps
from pkgutil import resolve_name
from typing import Any

_GPU = "vllm.v1.worker.gpu"
_GRAPH_MANAGER = f"{_GPU}.cudagraph_utils:CudaGraphManager"
_DRAFT_SPECULATOR = f"{_GPU}.spec_decode.speculator:DraftModelSpeculator"
_DSPARK = f"{_GPU}.spec_decode.dspark.speculator:DSparkSpeculator"
_MODELS = "vllm.model_executor.models"
_LOGITS = "vllm.model_executor.layers.logits_processor:LogitsProcessor"
_GROUP = "vllm.distributed.parallel_state:GroupCoordinator"
_PARALLEL_STATE = "vllm.distributed.parallel_state"

_ONE_RANK = "The draft is built whole, as by a single rank, with no process group."
_HEAR_OF_UPDATES = "vLLM tells nobody of new weights, and packed copies must follow them."
_PICK_FROM_THE_LIST = "With `shortlist`, stock must pick from the same list as the round."
_COUNT_ROUNDS = "To count which of stock's rounds ran in a graph."
_FAIL_TOGETHER = "So that a fault on one rank does not leave the others waiting in a collective."
_SEE_KEYS = "With FlashInfer, a fused kernel writes a block draft's keys straight to the cache, unseen by the check."
_RUN_HEAD_STEPS = "With `head_steps`, stock must capture and run only that many steps."
_KEEP_ALL_K = "With `head_steps`, a block draft is built short, and the target still verifies k drafts."
_FOLLOW_D2T = "Stock's sampler works out its columns only at load, and an update may change `d2t`."


class How(Enum):
    READ = "read"
    ADDED = "added"
    FOR_GOOD = "changed for the engine's life"
    ON_META = "changed while the draft is built on the meta device"
    WHILE_LOADING = "changed while the draft loads"
    IN_THE_CHECK = "changed during the self-check"
    WHILE_WE_DRAFT = "changed while our round drafts"
    WHILE_STOCK_DRAFTS = "changed while stock drafts or captures"
    IN_A_COMMAND = "changed in the engine of `bench` or `tune`"


class Patch(Enum):
    """Each row has an owner, an attribute of that owner or of its instances, what we do with it, and why.

    If the oldest supported vLLM lacks the attribute, the row ends with the release that added it.
    """

    # fmt: off
    # The front end and the metrics.
    METHOD_OPTIONS = (
        "vllm.config.speculative", "_METHOD_SPECIFIC_OPTIONS", How.READ,
        "A `graph_` method must take the options that stock's class for the same draft takes.",
    )
    ENGINE_ARGS = (
        "vllm.engine.arg_utils", "EngineArgs", How.READ,
        "Is found on the call stack, because no hook is given `--load-format` or `--download-dir`.",
    )
    RUN_HEADLESS = (
        "vllm.entrypoints.cli.serve", "run_headless", How.READ,
        "Is looked for on the call stack, because no hook is told that a node serves no `/metrics`.",
    )
    WORKER_METRICS = (
        "vllm.v1.worker.worker_base:WorkerBase", "graph_proposer_metrics", How.ADDED,
        "An offline `LLM` has no other route to a worker's counts.",
    )
    FORGET_HISTORY = (
        "vllm.v1.worker.worker_base:WorkerBase", "graph_proposer_forget_history", How.ADDED,
        "So that `collective_rpc` can empty the history of earlier answers.",
    )
    SCRAPE = (
        "prometheus_client.multiprocess:MultiProcessCollector", "collect", How.FOR_GOOD,
        "With several API servers, vLLM serves this one collector, so it has to add our series.",
    )

    # Checking a draft's tensors.
    DRAFT_INVENTORY = (
        "vllm.config:ModelConfig", "graph_proposer_inventory", How.ADDED,
        "Carries the names and shapes of the draft's tensors from the front end to the workers.",
    )
    WORLD_GROUP = _PARALLEL_STATE, "_WORLD", How.ON_META, _ONE_RANK
    TP_GROUP = _PARALLEL_STATE, "_TP", How.ON_META, _ONE_RANK
    PP_GROUP = _PARALLEL_STATE, "_PP", How.ON_META, _ONE_RANK
    DP_GROUP = _PARALLEL_STATE, "_DP", How.ON_META, _ONE_RANK
    EP_GROUP = _PARALLEL_STATE, "_EP", How.ON_META, _ONE_RANK
    ETP_GROUP = _PARALLEL_STATE, "_ETP", How.ON_META, _ONE_RANK
    DCP_GROUP = _PARALLEL_STATE, "_DCP", How.ON_META, _ONE_RANK
    PCP_GROUP = _PARALLEL_STATE, "_PCP", How.ON_META, _ONE_RANK
    ROTARY_TABLES = (
        "vllm.model_executor.layers.rotary_embedding", "_ROPE_DICT", How.ON_META,
        "The real models would otherwise be given the cached tables, which hold no values.",
    )
    PLATFORM_LAYERS = (
        "vllm.model_executor.custom_op", "op_registry_oot", How.ON_META,
        "vllm-ascend's own layers keep the first rotary table and the experts' settings in global variables.",
    )
    ROUTED_EXPERTS = (
        "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts", "__init__", How.ON_META,
        "vllm-ascend passes it an argument that only its own layer takes.",
    )
    OFFLOADER = (
        "vllm.model_executor.offloader.base", "_instance", How.ON_META,
        "The trial layers must not count against the budget for offloading.",
    )
    LATENT_ATTENTION = (
        "vllm.model_executor.layers.attention:MLAAttention", "__init__", How.ON_META,
        "That layer has no weights, and its kernels would reserve memory on the device.",
    )

    # Loading and updating weights.
    DRAFT_OWN_LAYERS = (
        "vllm.config:ModelConfig", "graph_proposer_own_layers", How.ADDED,
        "Tells the workers which of `embed_tokens` and `lm_head` the files of a draft with dummy weights hold.",
    )
    DUMMY_LOADER = (
        "vllm.model_executor.model_loader.dummy_loader:DummyModelLoader", "load_weights", How.WHILE_LOADING,
        "With dummy weights, vLLM would give the draft the target's layers in place of its own.",
    )
    LOAD_WEIGHTS = (
        f"{_MODELS}.llama_eagle3:Eagle3LlamaForCausalLM", "load_weights", How.FOR_GOOD,
        f"On the draft and the target. {_HEAR_OF_UPDATES} It also keeps the draft's updates out of the target.",
    )
    AFTER_LOADING = (
        "vllm.model_executor.model_loader.weight_utils:finalize_model_weights", "process_weights_after_loading",
        How.FOR_GOOD, f"On the draft and the target. {_HEAR_OF_UPDATES}",
    )
    REFRESH_DERIVED = (
        f"{_GPU}.model_runner:GPUModelRunner", "refresh_derived_weights", How.FOR_GOOD,
        f"On the draft. {_HEAR_OF_UPDATES}",
    )
    PARAMETERS = (
        "torch.nn:Module", "_parameters", How.WHILE_LOADING,
        "Parameters that the draft shares with the target are hidden from the draft's updates.",
    )
    EAGLE_LOADER = (
        f"{_MODELS}.llama_eagle:LlamaModel", "load_weights", How.WHILE_LOADING,
        "vLLM drops the bias of an EAGLE head's `fc`.",
    )
    BLOCK_EMBEDDING = (
        f"{_MODELS}.qwen3_dflash:DFlashQwen3Model", "embed_input_ids", How.FOR_GOOD,
        "A block draft must see a borrowed embedding at the scale of its training.",
    )

    # The draft's logits.
    VOCAB_SIZE = (
        _LOGITS, "org_vocab_size", How.FOR_GOOD,
        "A head whose vocabulary is padded past the target's must not draft from the padding.",
    )
    LOGITS = _LOGITS, "forward", How.FOR_GOOD, _PICK_FROM_THE_LIST
    TOP_TOKENS = _LOGITS, "get_top_tokens", How.FOR_GOOD, _PICK_FROM_THE_LIST
    TOP_K_TOKENS = _LOGITS, "get_top_k_tokens", How.FOR_GOOD, _PICK_FROM_THE_LIST

    # Stock's samplers, which the round calls for probabilistic drafts.
    COPY_REQUEST_INPUTS = (
        _DRAFT_SPECULATOR, "_copy_request_inputs", How.READ,
        "Gives stock's sampler a step's slots, temperatures and seeds.",
    )
    MARKOV_CHAIN = _DSPARK, "_sample_markov_chain", How.READ, "Draws a DSpark block as the verifier expects."
    SCATTER_INDEX = _DSPARK, "_d2t_scatter_index", How.READ, _FOLLOW_D2T
    SCATTER_BUFFER = _DSPARK, "_draft_scatter_buf", How.READ, _FOLLOW_D2T

    # A head that runs fewer steps than k.
    NUM_STEPS = _DRAFT_SPECULATOR, "num_speculative_steps", How.WHILE_STOCK_DRAFTS, _RUN_HEAD_STEPS
    CONFIDENCES = (
        _DRAFT_SPECULATOR, "draft_token_confidence_probs", How.WHILE_STOCK_DRAFTS,
        "With `head_steps`, the head fills only the first of the k columns.",
    )
    GRAPH_CONFIG = _GRAPH_MANAGER, "vllm_config", How.FOR_GOOD, f"On that of the later steps. {_RUN_HEAD_STEPS}"
    VALIDATE_CONFIG = "vllm.config:VllmConfig", "__post_init__", How.FOR_GOOD, _KEEP_ALL_K
    INIT_DRAFT_LOGITS = _DRAFT_SPECULATOR, "_init_draft_logits", How.FOR_GOOD, _KEEP_ALL_K
    GRAPH_CONTEXT_ROWS = (
        f"{_GPU}.spec_decode.dflash.speculator:DFlashSpeculator", "_num_graph_context_tokens", How.FOR_GOOD,
        _KEEP_ALL_K,
    )

    # Stock's graphs.
    PLANNED_GRAPHS = (
        _GRAPH_MANAGER, "_capture_descs", How.READ,
        "To know before any capture which batches stock would have a graph for.",
    )
    DISPATCH = _GRAPH_MANAGER, "dispatch", How.FOR_GOOD, "To have stock draft a control round without its graphs."
    RUN_FULL_GRAPH = _GRAPH_MANAGER, "run_fullgraph", How.FOR_GOOD, _COUNT_ROUNDS
    RUN_PIECEWISE_GRAPH = _GRAPH_MANAGER, "run_pw_graph", How.FOR_GOOD, _COUNT_ROUNDS
    RELEASE_GRAPHS = (
        _GRAPH_MANAGER, "release_graphs", How.FOR_GOOD,
        "On Ascend, to hear that a deep sleep drops all graphs.",
    )

    # The self-check.
    ATTENTION = (
        "vllm.model_executor.layers.attention:Attention", "forward", How.IN_THE_CHECK,
        "To run the draft's module with no cache.",
    )
    WRITE_CACHE = (
        "vllm.v1.attention.backends.triton_attn:TritonAttentionImpl", "do_kv_cache_update", How.IN_THE_CHECK,
        "On any attention backend, to see what a block draft would write to its cache.",
    )
    FUSED_BLOCK_WRITE = (
        f"{_MODELS}.qwen3_dflash:DFlashQwen3Attention", "fuse_qknorm_rope_kv_insert", How.IN_THE_CHECK,
        _SEE_KEYS, "0.36",
    )
    FUSED_CONTEXT_WRITE = (
        f"{_MODELS}.qwen3_dflash:DFlashQwen3Model", "_fused_context_kv_writer", How.IN_THE_CHECK,
        _SEE_KEYS, "0.36",
    )
    ALL_REDUCE = _GROUP, "_all_reduce_out_place", How.IN_THE_CHECK, _FAIL_TOGETHER
    ALL_GATHER = _GROUP, "_all_gather_out_place", How.IN_THE_CHECK, _FAIL_TOGETHER
    REDUCE_SCATTER = _GROUP, "_reduce_scatter_out_place", How.IN_THE_CHECK, _FAIL_TOGETHER
    EXPERTS = (
        f"{_MODELS}.qwen3_moe:Qwen3MoeSparseMoeBlock", "forward", How.IN_THE_CHECK,
        f"On any layer of experts. {_FAIL_TOGETHER}",
    )

    # The commands.
    PROPOSE = (
        f"{_GPU}.spec_decode.speculator:BaseSpeculator", "propose", How.IN_A_COMMAND,
        "To time a step's drafting, to repeat it, or to leave it out.",
    )
    SCHEDULE = (
        "vllm.v1.core.sched.scheduler:Scheduler", "dynamic_sd_lookup", How.IN_A_COMMAND,
        "So that `tune` can run every k in one engine.",
    )
    DRAFT_CLOCK = (
        "vllm.v1.worker.worker_base:WorkerBase", "graph_proposer_clock", How.ADDED,
        "Under `tune`, it keeps a worker's timings from one call to the next.",
    )

    # vLLM's CPU backend.
    PACK_ON_CPU = (
        "vllm.model_executor.layers.utils", "dispatch_cpu_unquantized_gemm", How.FOR_GOOD,
        "On vLLM's CPU backend, the draft's layers must keep the matrices that they pack.",
    )
    CONTEXT_KEY_NORM = (
        f"{_MODELS}.qwen3_dflash:DFlashQwen3Model", "_normalize_context_k", How.FOR_GOOD,
        "On vLLM's CPU backend, a block draft would norm every layer's keys with the first layer's weight.",
    )
    CPU_COMPILE = (
        "vllm.v1.worker.cpu.model_runner:CPUModelRunner", "warming_up_model", How.IN_A_COMMAND,
        "`bench` does not time the target, so it has only the draft compiled.",
    )
    CPU_WARM_UP = (
        "vllm.v1.worker.cpu_worker:CPUWorker", "compile_or_warm_up_model", How.FOR_GOOD,
        "That worker never asks a speculator to capture, and our graphs must be ready before the first request.",
    )
    TAKE_DRAFTS = (
        f"{_GPU}.model_runner:GPUModelRunner", "take_draft_token_ids", How.FOR_GOOD,
        "With lookup on vLLM's CPU backend, the scheduler is given only the drafts that are worth verifying.",
    )

    # vllm-ascend.
    ASCEND_SPECULATORS = (
        "vllm_ascend.worker.v2.spec_decode", "_UPSTREAM_TO_ASCEND_SPECULATOR", How.READ,
        "vllm-ascend swaps in its own speculators only for vLLM's own methods.",
    )
    ASCEND_TARGET_LENGTHS = (
        "vllm_ascend.attention.attention_v1:AscendAttentionMetadataBuilder", "speculative_config", How.WHILE_WE_DRAFT,
        "Beside a block draft, the target's builder waits for the device's lengths, which our round does not need.",
    )
    # fmt: on

    def __init__(self, owner: str, attribute: str, how: How, reason: str, since: str | None = None) -> None:
        self.owner = owner
        self.attribute = attribute
        self.how = how
        self.reason = reason
        self.since = since

    def get(self, instance: object = None) -> Any:
        """Reads the attribute of `instance`, or of the row's own owner."""
        return getattr(self._or_owner(instance), self.attribute)

    def set(self, value: object, instance: object = None) -> None:
        setattr(self._or_owner(instance), self.attribute, value)

    def wrap(self, wrapper: Callable[..., Any], instance: object = None) -> None:
        """From now on the method calls `wrapper`, with the method that it replaces and then its own arguments."""
        self.set(self._wrapped(wrapper, instance), instance)

    def wrapping(self, wrapper: Callable[..., Any], instance: object = None) -> AbstractContextManager[None]:
        """As `wrap`, but only within the context."""
        return self.setting(self._wrapped(wrapper, instance), instance)

    @contextmanager
    def setting(self, value: object, instance: object = None) -> Iterator[None]:
        """As `set`, but only within the context."""
        instance = self._or_owner(instance)
        was_its_own = self.attribute in vars(instance)
        original = vars(instance).get(self.attribute)
        self.set(value, instance)
        try:
            yield
        finally:
            if was_its_own:
                self.set(original, instance)
            else:  # it came from the class
                delattr(instance, self.attribute)

    def _wrapped(self, wrapper: Callable[..., Any], instance: object) -> Callable[..., Any]:
        own = self.get(instance)

        @wraps(own)  # vLLM marks some methods, and looks for the mark later
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(own, *args, **kwargs)

        return method

    def resolve_owner(self) -> Any:
        return resolve_name(self.owner)

    def _or_owner(self, instance: object) -> object:
        return self.resolve_owner() if instance is None else instance
