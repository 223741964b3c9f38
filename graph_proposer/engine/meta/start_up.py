"""A worker's part in the check at start-up. It runs before the target's weights load."""

from typing import Any

from graph_proposer.checkpoint.report import Report
from graph_proposer.engine.config.checkpoint import act_on
from graph_proposer.engine.meta.judge import judge_tensors
from graph_proposer.engine.patches import Patch
from graph_proposer.serving.options import Options


def refuse_misfitting_tensors(vllm_config: Any) -> None:
    """The front end has read the files. It cannot build the module, since a module asks about its device."""
    spec = vllm_config.speculative_config
    inventory = Patch.DRAFT_INVENTORY.get(spec.draft_model_config)
    # A class that we do not know might leave something of its trial build behind.
    if inventory and inventory.is_known:
        report = Report(vllm_config.model_config.model, spec.model)
        judge_tensors(vllm_config, inventory, report)
        act_on(report, refuse=Options.parse(spec.speculator_options).check_checkpoint)
