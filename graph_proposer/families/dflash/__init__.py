"""DFlash drafts with Qwen3's layers."""

from graph_proposer.families.dflash.files import RULES
from graph_proposer.families.dflash.maths import DFlash, DFlashWeights
from graph_proposer.families.dflash.round import BlockRound
from graph_proposer.families.family import Architecture, Family
from graph_proposer.families.view import ModuleView
from graph_proposer.selfcheck.block import BlockComparison

_VALUE_SCALE = "model.layers.0.self_attn.v_scale"


def borrow(module: ModuleView) -> DFlashWeights:
    has_fc = module.flag("model.use_aux_hidden_state")
    has_mask_embedding = module.flag("model.has_separate_mask_embedding")
    return DFlashWeights(
        **module.block_set_up(),
        **module.common_weights(),
        fc=module.linear("model.fc") if has_fc else None,
        states_width=module.integer("model.fc.input_size" if has_fc else "config.hidden_size"),
        hidden_norm=module.norm("model.hidden_norm"),
        norm=module.norm("model.norm"),
        mask_embedding=module.tensor("model.mask_embedding") if has_mask_embedding else None,
        attention_value_scale=module.real(_VALUE_SCALE) if module.has(_VALUE_SCALE) else None,
    )


_ARCHITECTURE = Architecture(DFlash, borrow, round=BlockRound, comparison=BlockComparison)

FAMILY = Family(architectures={"DFlashQwen3ForCausalLM": _ARCHITECTURE}, files=RULES)
