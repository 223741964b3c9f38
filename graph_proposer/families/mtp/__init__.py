"""MTP heads. They differ in the names of their parts, and in a few details of their input."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from graph_proposer.families.mtp.maths import Mtp, MtpWeights
from graph_proposer.engine.draft.module import Family, LoadedDraft, common_fields
from graph_proposer.engine.draft.view import Lender


@dataclass(frozen=True)
class _Borrow:
    """The first four are names within the MTP module."""

    embedding_norm: str
    hidden_norm: str
    fc: str
    final_norm: str | None
    hidden_first: bool = False
    blank_first_token: bool = False
    norms_add_one: bool = False

    def __call__(self, draft: LoadedDraft, lend: Lender) -> MtpWeights:
        module, lend = _module(draft.model), replace(lend, norms_add_one=self.norms_add_one)
        part = module.get_submodule
        return MtpWeights(
            **common_fields(
                draft, lend, module.shared_head.head if hasattr(module, "shared_head") else draft.model.lm_head
            ),
            embedding_norm=lend.norm(part(self.embedding_norm)),
            hidden_norm=lend.norm(part(self.hidden_norm)),
            fc=lend.linear(part(self.fc)),
            norm=lend.norm(part(self.final_norm)) if self.final_norm else None,
            states_width=len(part(self.hidden_norm).weight),
            hidden_first=self.hidden_first,
            blank_first_token=self.blank_first_token,
        )


def _module(model: Any) -> Any:
    """The first. A run that would use several has gone to stock before it loads."""
    modules = getattr(model.model, "mtp_layers", None) or model.model.layers
    return next(iter(modules.values())) if isinstance(modules, nn.ModuleDict) else model.model


def _layers(model: Any) -> list[Any]:
    module = _module(model)
    return [module.layers[0] if module is model.model else module.mtp_block]


def _family(borrow: _Borrow) -> Family:
    return Family(Mtp, borrow, _layers)


GLM = _family(_Borrow("enorm", "hnorm", "eh_proj", "shared_head.norm", blank_first_token=True))
MIMO = _family(
    _Borrow(
        "token_layernorm",
        "hidden_layernorm",
        "input_proj",
        "final_layernorm",
        hidden_first=True,
        blank_first_token=True,
    )
)
ERNIE = _family(_Borrow("mtp_emb_norm", "mtp_hidden_norm", "mtp_linear_proj", None, blank_first_token=True))
# The class of its norms differs by platform, so only the family can say that they add one.
QWEN = _family(_Borrow("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", norms_add_one=True))
