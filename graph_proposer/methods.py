"""The methods that graph-proposer offers. Names only, because every vLLM process imports this table."""

from typing import NamedTuple

PREFIX = "graph_"
_STOCK, _CHECKS = "vllm.v1.worker.gpu.spec_decode", "graph_proposer.checkpoint"


class Method(NamedTuple):
    stock_config: str  # the class of vLLM's that ours extends
    draft: str  # what its draft is called in a message
    check: str  # the function that compares such a draft with its target, as "module:function"


# By vLLM's name for the method. Ours is that name after PREFIX.
METHODS = {
    "eagle3": Method(
        f"{_STOCK}.eagle.config.Eagle3SpeculatorConfig", "an EAGLE-3 head", f"{_CHECKS}.eagle:check_eagle3"
    ),
    "eagle": Method(f"{_STOCK}.eagle.config.EagleSpeculatorConfig", "an EAGLE head", f"{_CHECKS}.eagle:check_eagle1"),
    "mtp": Method(
        f"{_STOCK}.mtp.config.MTPSpeculatorConfig", "a checkpoint with an MTP head", f"{_CHECKS}.mtp:check_mtp"
    ),
    "dflash": Method(
        f"{_STOCK}.dflash.config.DFlashSpeculatorConfig", "a DFlash draft", f"{_CHECKS}.block:check_block_draft"
    ),
    "dspark": Method(
        f"{_STOCK}.dspark.config.DSparkSpeculatorConfig", "a DSpark draft", f"{_CHECKS}.block:check_block_draft"
    ),
    "draft_model": Method(
        f"{_STOCK}.standalone_ar.config.StandaloneARSpeculatorConfig",
        "a small model with the target's vocabulary",
        f"{_CHECKS}.draft_model:check_draft_model",
    ),
}
