"""The method's configuration. The front end builds it, so bad input is refused before any weights load."""

from graph_proposer.serving.versions import check_versions

check_versions()  # before the imports below, which would fail less clearly

from pathlib import Path  # noqa: E402
from typing import Any  # noqa: E402

from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig  # noqa: E402

from capture.backend import resolve_backend  # noqa: E402
from graph_proposer.devices import check_quantization  # noqa: E402
from graph_proposer.serving.metrics import publish_metrics  # noqa: E402
from graph_proposer.serving.options import Options  # noqa: E402

_NAME_A_HEAD = 'Set "model" in --speculative-config to the folder or Hugging Face name of an EAGLE-3 head.'


class GraphEagle3Config(Eagle3SpeculatorConfig):
    speculator_class = (
        "graph_proposer.serving.ascend.AscendGraphEagle3Speculator"
        if current_platform.device_type == "npu"
        else "graph_proposer.serving.speculator.GraphEagle3Speculator"
    )
    supported_options = Eagle3SpeculatorConfig.supported_options | {"speculator_options"}

    @classmethod
    def default_model(cls, spec: Any) -> Any:
        try:
            return super().default_model(spec)
        except ValueError as error:
            raise ValueError(f"graph_eagle3 was given no head. {_NAME_A_HEAD}") from error

    @classmethod
    def configure(cls, spec: Any) -> None:
        options = Options.parse(spec.speculator_options)
        backend = resolve_backend(options.backend, current_platform.device_type)
        if current_platform.device_type != "npu":  # where every backend has Ascend's int8 matmul
            check_quantization(backend, options.quantization)
        if spec.model is None:
            raise ValueError(f"graph_eagle3 was given no head. {_NAME_A_HEAD}")
        try:
            super().configure(spec)
        except (OSError, ValueError) as error:
            if spec.draft_model_config is not None or Path(spec.model, "config.json").is_file():
                raise
            raise ValueError(f"Cannot find the head {spec.model!r}. {_NAME_A_HEAD} vLLM said: {error}") from None
        _check_hidden_size(spec)
        publish_metrics()


def _check_hidden_size(spec: Any) -> None:
    head, target = spec.draft_model_config.hf_config, spec.target_model_config
    expected = getattr(head, "target_hidden_size", None) or head.hidden_size
    if expected != target.get_hidden_size():
        raise ValueError(
            f"The head {spec.model!r} is for a target of hidden size {expected}, but {target.model!r} has "
            f"{target.get_hidden_size()}. Use a head that was trained for this target."
        )
