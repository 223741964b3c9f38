"""MTP heads. They differ in the names of their parts, and in a few details of their input."""

from dataclasses import dataclass

from graph_proposer.families.family import Architecture, Family
from graph_proposer.families.mtp.files import RULES
from graph_proposer.families.mtp.maths import Mtp, MtpWeights
from graph_proposer.families.view import ModuleView


@dataclass(frozen=True, kw_only=True)
class Style:
    """One publisher's MTP module. The strings are the names of its parts."""

    embedding_norm: str
    hidden_norm: str
    fc: str
    final_norm: str | None
    hidden_first: bool = False
    blank_first_token: bool = False

    def borrow(self, module: ModuleView) -> MtpWeights:
        mtp = _first_mtp_module(module)
        hidden_norm = module.norm(f"{mtp}.{self.hidden_norm}")
        lm_head = f"{mtp}.shared_head.head" if module.has(f"{mtp}.shared_head") else "lm_head"
        return MtpWeights(
            **module.common_weights(lm_head),
            embedding_norm=module.norm(f"{mtp}.{self.embedding_norm}"),
            hidden_norm=hidden_norm,
            fc=module.linear(f"{mtp}.{self.fc}"),
            norm=module.norm(f"{mtp}.{self.final_norm}") if self.final_norm else None,
            states_width=len(hidden_norm),
            hidden_first=self.hidden_first,
            blank_first_token=self.blank_first_token,
        )


def _first_mtp_module(module: ModuleView) -> str:
    """A run that would use several modules has gone to stock before it loads."""
    first = module.children("model.mtp_layers" if module.has("model.mtp_layers") else "model.layers")[0]
    return first if module.has(f"{first}.mtp_block") else "model"


def _layers(module: ModuleView) -> list[str]:
    mtp = _first_mtp_module(module)
    return ["model.layers.0" if mtp == "model" else f"{mtp}.mtp_block"]


_GLM = Style(
    embedding_norm="enorm", hidden_norm="hnorm", fc="eh_proj", final_norm="shared_head.norm", blank_first_token=True
)
_MIMO = Style(
    embedding_norm="token_layernorm",
    hidden_norm="hidden_layernorm",
    fc="input_proj",
    final_norm="final_layernorm",
    hidden_first=True,
    blank_first_token=True,
)
_ERNIE = Style(
    embedding_norm="mtp_emb_norm",
    hidden_norm="mtp_hidden_norm",
    fc="mtp_linear_proj",
    final_norm=None,
    blank_first_token=True,
)
_QWEN = Style(embedding_norm="pre_fc_norm_embedding", hidden_norm="pre_fc_norm_hidden", fc="fc", final_norm="norm")
# The class of Qwen's norms differs by platform, so only the family can say that they add one.
_QWEN_ARCHITECTURE = Architecture(Mtp, _QWEN.borrow, layers=_layers, norms_add_one=True)

FAMILY = Family(
    architectures={
        "Glm4MoeMTP": Architecture(Mtp, _GLM.borrow, layers=_layers),
        "MiMoMTP": Architecture(Mtp, _MIMO.borrow, layers=_layers),
        "ErnieMTP": Architecture(Mtp, _ERNIE.borrow, layers=_layers),
        "Qwen3NextMTP": _QWEN_ARCHITECTURE,
        "Qwen3_5MTP": _QWEN_ARCHITECTURE,
        "Qwen3_5MoeMTP": _QWEN_ARCHITECTURE,
    },
    files=RULES,
)
