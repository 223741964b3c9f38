"""Which speculator class the worker builds: one of ours, or the one that stock picks for this checkpoint."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.speculator_config import get_speculator_config_class

from graph_proposer.serving.frontend.options import Options
from graph_proposer.serving.metrics import publish_handover
from graph_proposer.serving.settings import announce_handover


def speculator_class(method: str) -> str:
    """`method` is vLLM's name, without our prefix."""
    module = "ascend.Ascend" if current_platform.device_type == "npu" else "speculator."
    family = {"mtp": "Mtp", "draft_model": "DraftModel"}.get(method, "Eagle3")
    return f"graph_proposer.serving.{module}Graph{family}Speculator"


def leaves_to_stock(config_class: type, spec: Any, options: Options) -> bool:
    """Some checkpoints get another speculator class from stock, such as multi-module MTP. So they do from us."""
    method, spec.custom_method = spec.custom_method, None
    stock = get_speculator_config_class(spec)
    if issubclass(config_class, stock):
        spec.custom_method = method
        return False
    reason = f"drafts that need {stock.__name__.removesuffix('Config')}"
    announce_handover(reason, spec.method, strict=options.strict)
    spec.speculator_options = None
    publish_handover(reason)
    return True
