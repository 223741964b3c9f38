"""The methods' configurations. The front end builds them, so bad input is refused before any weights load."""

from graph_proposer.serving.frontend.versions import check_versions

check_versions()  # before the imports below, which would fail less clearly

from pathlib import Path  # noqa: E402
from typing import Any, ClassVar  # noqa: E402

from vllm.logger import init_logger  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.worker.gpu.spec_decode import speculator_config  # noqa: E402
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig, EagleSpeculatorConfig  # noqa: E402
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig  # noqa: E402
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import StandaloneARSpeculatorConfig  # noqa: E402

from graph_proposer.capture.backend import resolve_backend  # noqa: E402
from graph_proposer.devices import check_quantization  # noqa: E402
from graph_proposer.serving.frontend.checkpoint import check_at_start_up  # noqa: E402
from graph_proposer.serving.frontend.options import Options  # noqa: E402
from graph_proposer.serving.metrics import publish_handover, publish_metrics  # noqa: E402
from graph_proposer.serving.settings import announce_handover  # noqa: E402

logger = init_logger("vllm.graph_proposer")

_SPECULATORS = "graph_proposer.serving." + ("ascend.Ascend" if current_platform.device_type == "npu" else "speculator.")


def _keep_draft_through_sleep(model_config: Any) -> None:
    """Level-2 sleep discards every parameter that is not listed, and the reload after it restores only the target's."""
    if "draft.*" not in model_config.sleep_preserve_parameter_names:
        model_config.sleep_preserve_parameter_names = [*model_config.sleep_preserve_parameter_names, "draft.*"]


class GraphConfig(speculator_config.DraftModelSpeculatorConfig):
    draft_kind: ClassVar[str]

    @classmethod
    def default_model(cls, spec: Any) -> Any:
        try:
            return super().default_model(spec)
        except ValueError as error:
            raise ValueError(f"{spec.custom_method} was given no head. {cls._name_a_head()}") from error

    @classmethod
    def configure(cls, spec: Any) -> None:
        options = Options.parse(spec.speculator_options)
        backend = resolve_backend(options.backend, current_platform.device_type)
        if current_platform.device_type != "npu":  # where every backend has Ascend's int8 matmul
            check_quantization(backend, options.quantization)
        if spec.model is None:
            raise ValueError(f"{spec.custom_method} was given no head. {cls._name_a_head()}")
        try:
            super().configure(spec)
        except (OSError, ValueError) as error:
            if spec.draft_model_config is not None or Path(spec.model, "config.json").is_file():
                raise
            raise ValueError(f"Cannot find the head {spec.model!r}. {cls._name_a_head()} vLLM said: {error}") from None
        _keep_draft_through_sleep(spec.target_model_config)
        publish_metrics()
        if not cls._leaves_to_stock(spec, options):
            check_at_start_up(spec)

    @classmethod
    def _leaves_to_stock(cls, spec: Any, options: Options) -> bool:
        """Some checkpoints get another speculator class from stock, such as multi-module MTP. So they do from us."""
        method, spec.custom_method = spec.custom_method, None
        stock = speculator_config.get_speculator_config_class(spec)
        if issubclass(cls, stock):
            spec.custom_method = method
            return False
        reason = f"drafts that need {stock.__name__.removesuffix('Config')}"
        announce_handover(reason, spec.method, strict=options.strict)
        spec.speculator_options = None
        publish_handover(reason)
        return True

    @classmethod
    def _name_a_head(cls) -> str:
        return f'Set "model" in --speculative-config to the folder or Hugging Face name of {cls.draft_kind}.'


class GraphEagle3Config(GraphConfig, Eagle3SpeculatorConfig):
    draft_kind = "an EAGLE-3 head"
    speculator_class = f"{_SPECULATORS}GraphEagle3Speculator"
    supported_options = Eagle3SpeculatorConfig.supported_options | {"speculator_options"}


class GraphEagleConfig(GraphConfig, EagleSpeculatorConfig):
    draft_kind = "an EAGLE head"
    speculator_class = f"{_SPECULATORS}GraphEagle3Speculator"
    supported_options = EagleSpeculatorConfig.supported_options | {"speculator_options"}


class GraphMtpConfig(GraphConfig, MTPSpeculatorConfig):
    draft_kind = "a checkpoint with an MTP head"
    speculator_class = f"{_SPECULATORS}GraphMtpSpeculator"
    supported_options = MTPSpeculatorConfig.supported_options | {"speculator_options"}


class GraphDraftModelConfig(GraphConfig, StandaloneARSpeculatorConfig):
    draft_kind = "a small model with the target's vocabulary"
    speculator_class = f"{_SPECULATORS}GraphDraftModelSpeculator"
    supported_options = StandaloneARSpeculatorConfig.supported_options | {"speculator_options"}

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        super().adapt_draft_model_config(spec)
        # vLLM splits a draft's linear layers over all ranks whatever this says. Its Transformers backend then takes
        # the setting for the attention's head counts, and fails in the first step.
        ranks = spec.target_parallel_config.tensor_parallel_size
        if spec.draft_tensor_parallel_size == 1 and ranks > 1:
            logger.info(
                "vLLM splits the draft over all %d ranks, so draft_tensor_parallel_size=1 has no effect.", ranks
            )
            spec.draft_tensor_parallel_size = ranks
