"""First-generation EAGLE heads."""

from graph_proposer.families.eagle.files import RULES
from graph_proposer.families.eagle.maths import Eagle, EagleWeights
from graph_proposer.families.family import Architecture, Family
from graph_proposer.families.view import ModuleView


def borrow(module: ModuleView) -> EagleWeights:
    return EagleWeights(
        **module.common_weights(),
        fc=module.linear("model.fc"),
        norm=None,
        states_width=module.integer("config.hidden_size"),
    )


FAMILY = Family(architectures={"EagleLlamaForCausalLM": Architecture(Eagle, borrow)}, files=RULES)
