"""The kinds of draft that graph-proposer serves. A new family is a folder here and a row below.

The rows hold only names, because every vLLM process imports this file to register the methods.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from graph_proposer.families.family import Architecture, Family

PREFIX = "graph_"


class Row(NamedTuple):
    package: str  # its `FAMILY` describes the family. A leading dot means a folder here
    method: str  # vLLM's name. Ours is that name after PREFIX
    stock_config: str  # the class that ours extends, within vllm.v1.worker.gpu.spec_decode
    draft: str  # what such a draft is called in a message

    def load(self) -> "Family":
        family: Family = import_module(self.package, __name__).FAMILY
        return family


# A checkpoint belongs to the first family that recognizes it, so a variant stands above the family that it extends.
FAMILIES = [
    Row(".dspark", "dspark", "dspark.config.DSparkSpeculatorConfig", "a DSpark draft"),
    Row(".dflash", "dflash", "dflash.config.DFlashSpeculatorConfig", "a DFlash draft"),
    Row(".eagle3", "eagle3", "eagle.config.Eagle3SpeculatorConfig", "an EAGLE-3 head"),
    Row(".eagle", "eagle", "eagle.config.EagleSpeculatorConfig", "an EAGLE head"),
    Row(
        ".draft_model",
        "draft_model",
        "standalone_ar.config.StandaloneARSpeculatorConfig",
        "a small model with the target's vocabulary",
    ),
    Row(".mtp", "mtp", "mtp.config.MTPSpeculatorConfig", "a checkpoint with an MTP head"),
]
METHODS = {row.method: row for row in FAMILIES}


def architecture_named(name: str) -> "Architecture[Any] | None":
    """Takes the name of one of vLLM's draft classes."""
    families = (row.load() for row in FAMILIES)
    return next((family.architectures[name] for family in families if name in family.architectures), None)
