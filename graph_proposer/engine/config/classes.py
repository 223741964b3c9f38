"""The methods' configurations. The front end builds them, so bad input is refused before any weights load."""

from graph_proposer.engine.versions import check_versions

check_versions()  # before the imports below, which would fail less clearly

from functools import cache  # noqa: E402
from pathlib import Path  # noqa: E402
from typing import Any  # noqa: E402

from vllm.logger import init_logger  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.utils.import_utils import resolve_obj_by_qualname  # noqa: E402

from graph_proposer.engine.config.checkpoint import (  # noqa: E402
    check_at_start_up,
    check_limits,
    explain_failure,
)
from graph_proposer.engine.config.head_steps import check_head_steps  # noqa: E402
from graph_proposer.engine.config.stock_class import FollowsStock  # noqa: E402
from graph_proposer.engine.metrics import publish_metrics  # noqa: E402
from graph_proposer.families import METHODS  # noqa: E402
from graph_proposer.round.devices import check_quantization, device_of, resolve_backend  # noqa: E402
from graph_proposer.serving.options import Options  # noqa: E402

logger = init_logger("vllm.graph_proposer")


@cache
def __getattr__(method: str) -> type:
    """Returns a method's config class. vLLM asks this module for it by the name that the plugin registered."""
    if method not in METHODS:
        raise AttributeError(method)
    stock = resolve_obj_by_qualname(f"vllm.v1.worker.gpu.spec_decode.{METHODS[method].stock_config}")
    return type(f"Graph{stock.__name__}", (GraphConfig, stock), {})


def _keep_draft_through_sleep(model_config: Any) -> None:
    """Level-2 sleep discards every parameter that is not listed, and the reload after it restores only the target's."""
    if "draft.*" not in model_config.sleep_preserve_parameter_names:
        model_config.sleep_preserve_parameter_names = [*model_config.sleep_preserve_parameter_names, "draft.*"]


def _follow_the_targets_revision(spec: Any) -> None:
    """A head inside the target was trained with that revision of it, but vLLM would load the latest."""
    target = spec.target_model_config
    if spec.revision is not None:
        return
    if spec.model in (target.model, target.model_weights):
        spec.revision = target.revision
        spec.code_revision = spec.code_revision or target.code_revision
    elif Path(target.model).parent.parent.name == "--".join(["models", *spec.model.split("/")]):
        spec.model = target.model  # offline, vLLM has put the revision's folder in place of the target's name


class GraphConfig(FollowsStock):
    """What every method adds to stock's config class."""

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
        check_quantization(device_of(current_platform.device_type), backend, options.quantization)
        if spec.model is None:
            raise ValueError(f"{spec.custom_method} was given no head. {cls._name_a_head()}")
        _follow_the_targets_revision(spec)
        check_limits(spec, refuse=options.check_checkpoint)
        try:
            super().configure(spec)
        except (OSError, ValueError) as error:
            if explanation := explain_failure(spec):
                raise ValueError(explanation) from error
            if spec.draft_model_config is not None or Path(spec.model, "config.json").is_file():
                raise
            raise ValueError(f"Cannot find the head {spec.model!r}. {cls._name_a_head()} vLLM said: {error}") from None
        check_head_steps(spec)
        check_at_start_up(spec, refuse=options.check_checkpoint)
        _keep_draft_through_sleep(spec.target_model_config)
        publish_metrics()

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        super().adapt_draft_model_config(spec)
        # vLLM splits a stand-alone draft's linear layers over all ranks whatever this says. Its Transformers backend
        # then takes the setting for the attention's head counts, and fails in the first step.
        ranks = spec.target_parallel_config.tensor_parallel_size
        if not cls.uses_target_hidden_states and spec.draft_tensor_parallel_size == 1 and ranks > 1:
            logger.info(
                "vLLM splits the draft over all %d ranks, so draft_tensor_parallel_size=1 has no effect.", ranks
            )
            spec.draft_tensor_parallel_size = ranks

    @classmethod
    def _name_a_head(cls) -> str:
        draft = METHODS[cls.base_method].draft
        return f'Set "model" in --speculative-config to the folder or Hugging Face name of {draft}.'
