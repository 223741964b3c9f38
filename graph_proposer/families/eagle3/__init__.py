"""EAGLE-3 heads, with Llama's or Qwen3's layers."""

from graph_proposer.families.eagle3.files import RULES
from graph_proposer.families.eagle3.maths import Eagle3, Eagle3Weights
from graph_proposer.families.family import Architecture, Family
from graph_proposer.families.view import ModuleView


def borrow(module: ModuleView) -> Eagle3Weights:
    has_fc = module.flag("model.use_aux_hidden_state")
    norms_of_each_state = module.children("model.fc_norm") if has_fc and module.has("model.fc_norm") else []
    return Eagle3Weights(
        **module.common_weights(),
        fc=module.linear("model.fc") if has_fc else None,
        hidden_norm=module.norm("model.layers.0.hidden_norm"),
        norm=module.norm("model.norm"),
        states_width=module.integer("model.fc_input_size" if has_fc else "config.hidden_size"),
        norm_before_fc=module.norm("model.input_norm") if has_fc and module.has("model.input_norm") else None,
        fc_norm=[module.norm(path) for path in norms_of_each_state],
        norm_before_residual=module.flag("config.norm_before_residual"),
        norm_output=module.flag("model.norm_output"),
    )


_CLASSES = "Eagle3LlamaForCausalLM", "AscendEagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"

FAMILY = Family(architectures=dict.fromkeys(_CLASSES, Architecture(Eagle3, borrow)), files=RULES)
