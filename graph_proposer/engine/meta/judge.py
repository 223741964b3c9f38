"""Turns what vLLM's loader makes of a draft's tensors into faults, each with a cure that has been tried."""

from typing import Any

from graph_proposer.checkpoint.config import LAYER_SECTION
from graph_proposer.checkpoint.inventory import Inventory
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.report import Report, as_text
from graph_proposer.checkpoint.wording import some
from graph_proposer.engine.config.checkpoint import act_on
from graph_proposer.engine.meta.build import CannotBuild, draft_on_meta
from graph_proposer.engine.meta.loader import Misfits, find_misfits
from graph_proposer.engine.patches import Patch
from graph_proposer.serving.options import Options

_NO_SETTING = "No setting gives them a place. Remove them if they are unused, or use a head trained without them."


def refuse_misfitting_tensors(vllm_config: Any) -> None:
    """A worker's part in the check at start-up. It runs before the target's weights load.

    The front end has read the files. It cannot build the module, since a module asks about its device.
    """
    spec = vllm_config.speculative_config
    inventory = Patch.DRAFT_INVENTORY.get(spec.draft_model_config)
    # A class that we do not know might leave something of its trial build behind.
    if inventory and inventory.is_known:
        report = Report(vllm_config.model_config.model, spec.model)
        judge_tensors(vllm_config, inventory, report)
        act_on(report, refuse=Options.parse(spec.speculator_options).check_checkpoint)


def judge_tensors(vllm_config: Any, inventory: Inventory, report: Report) -> None:
    """Adds to `report` what is missing, misshapen or unused."""
    try:
        with draft_on_meta(vllm_config) as model:
            misfits = find_misfits(model, inventory)
    except CannotBuild as error:
        if inventory.is_known:
            message = f"The tensors were not compared. vLLM cannot build the draft without a device: {error}"
            report.add(Finding.NOT_INSPECTED, message, "Watch the acceptance rate when you first serve it.")
        return
    if inventory.is_quantized_for_ascend:  # its quantizer adds biases to the norms, and vllm-ascend loads those
        misfits.dropped = [name for name in misfits.dropped if not name.endswith("norm.bias")]
    if not misfits:
        return
    cure = _tried_cure(vllm_config, inventory) or _cure_for_a_prefix(misfits)
    for finding, message, last_resort in _faults(misfits, inventory):
        # A class that we have no rules for may fill its parameters in ways that were not seen here.
        report.add(finding if inventory.is_known else Finding.NOT_INSPECTED, message, cure or last_resort)


def _faults(misfits: Misfits, inventory: Inventory) -> list[tuple[Finding, str, str]]:
    """Returns each finding with its message, and its cure if no setting is one."""
    faults = []
    if misfits.missing:
        message = f"The checkpoint lacks {some(misfits.missing)}, which would stay uninitialized."
        faults.append((Finding.MISSING_TENSORS, message, "Export the head again with them."))
    if misfits.misshapen:
        first, *others = misfits.misshapen
        message = f"{first!r} is {list(inventory.shapes[first])}, which does not fit vLLM's {misfits.misshapen[first]}."
        message += f" Also wrong: {some(others)}." if others else ""
        cure = "Give the config the sizes and the auxiliary layers that the head was trained with."
        faults.append((Finding.WRONG_SHAPE, message, cure))

    left_over, dropped = misfits.rejected, misfits.dropped
    if inventory.is_inside_target:  # such a loader skips whatever it takes for the target's
        left_over = left_over + [name for name in dropped if not name.endswith(".bias")]
        dropped = [name for name in dropped if name.endswith(".bias")]
    if left_over:
        is_sure = not (inventory.is_inside_target or inventory.is_quantized)
        finding = Finding.LEFT_OVER_TENSORS if is_sure else Finding.PERHAPS_LEFT_OVER
        has_scales = not inventory.is_quantized and any("scale" in name for name in left_over)
        cure = 'If the head is quantized, give its config a "quantization_config".' if has_scales else _NO_SETTING
        faults.append((finding, f"vLLM has no place for {some(left_over)}.", cure))
    if dropped:
        finding = Finding.PERHAPS_IGNORED if inventory.is_quantized_for_ascend else Finding.IGNORED_TENSORS
        faults.append((finding, f"vLLM silently drops {some(dropped)}, which lowers acceptance.", _NO_SETTING))
    return faults


def _tried_cure(vllm_config: Any, inventory: Inventory) -> str | None:
    """Builds the module again with each guess, and returns the first under which the tensors fit."""
    place = "its config"
    if inventory.is_speculators:
        place += f": in {LAYER_SECTION} for what describes its layers, and otherwise at the top"
    for guess in inventory.guesses:
        try:
            with draft_on_meta(vllm_config, guess) as model:
                misfits = find_misfits(model, inventory)
        except CannotBuild:
            continue
        cure = f"If the head was trained so, set {as_text(guess)} in {place}."
        if not misfits:
            return cure
        # A switch may ask for more biases than the head was trained with.
        only_biases = Misfits(missing=[name for name in misfits.missing if name.endswith(".bias")])
        has_biases = any(name.endswith("_proj.bias") for name in inventory.shapes)
        if misfits == only_biases and has_biases and all(value is True for value in guess.values()):
            return f"{cure} Then add zeros for {some(misfits.missing)}."
    return None


def _cure_for_a_prefix(misfits: Misfits) -> str | None:
    """For a head that was saved from inside a trainer's wrapper, so that its tensors are both missing and unused."""
    for name in misfits.rejected + misfits.dropped:
        prefix, _, rest = name.partition(".")
        if rest and any(missing.endswith(f".{rest}") for missing in misfits.missing):
            return f"Save the tensors without the prefix {prefix + '.'!r}."
    return None
