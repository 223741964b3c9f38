"""What a family tells the rest of graph-proposer about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Settings, Tensors
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.families.view import ModuleView
from graph_proposer.round.base import Round
from graph_proposer.round.head import Head
from graph_proposer.round.stepwise import StepwiseRound
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.reference import Comparison, Reference
from graph_proposer.selfcheck.stepwise import StepwiseComparison

WeightsT = TypeVar("WeightsT", bound=HeadWeights)


@dataclass(frozen=True)
class Architecture(Generic[WeightsT]):
    """How the round computes one of vLLM's draft classes."""

    head: type[Head[WeightsT]]  # the maths
    borrow: Callable[[ModuleView], WeightsT]  # finds the tensors that the maths needs
    round: type[Round] = StepwiseRound

    # Returns the paths of the decoder layers.
    layers: Callable[[ModuleView], list[str]] = lambda module: module.children("model.layers")
    norms_add_one: bool = False  # whether a norm multiplies by 1 plus its weight
    unsharded: Sequence[str] = ()  # the paths of layers that every rank holds whole by design

    # For the self-check.
    comparison: Callable[[Reference], Comparison] = StepwiseComparison
    # Asks vLLM's module for the logits [rows, vocab] of what drafts are picked from [rows, width].
    logits: Callable[[ModuleView, Tensor], Tensor] = lambda module, states: module.call("compute_logits", states)


@dataclass(frozen=True)
class FileRules:
    """What only a family knows of its checkpoints. vLLM itself judges the names and shapes of their tensors."""

    check: Callable[[Pair], None]  # adds facts and faults to the pair's report, and takes the inventory

    # To tell which family a checkpoint is of.
    is_evident: Callable[[Config, Tensors], bool]  # whether the files prove it to be of this one
    is_named: Callable[[Config], bool] = lambda head: False  # whether its config calls it a draft of this family
    is_likely: Callable[[Config], bool] = lambda head: False  # where the files prove nothing
    # Whether vLLM may serve it with this family's method, although it looks like another family's.
    may_be_a_variant: Callable[[Pair], bool] = lambda pair: False

    # For a head that may live inside its target: whether a tensor of this name is the head's.
    is_head_tensor: Callable[[Config, str], bool] | None = None
    num_layers: Callable[[Config], int] = lambda head: head.num_layers
    # Returns the settings that vLLM makes of a config in the speculators format.
    from_speculators: Callable[[Config], Settings] = lambda head: {}


@dataclass(frozen=True)
class Family:
    # By the exact name of vLLM's class, since a subclass may have other maths.
    architectures: Mapping[str, Architecture[Any]]
    files: FileRules
