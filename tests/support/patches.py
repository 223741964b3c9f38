"""Holds a row of the table of patches to the installed vLLM or vllm-ascend."""

import inspect
import re

from graph_proposer.engine.patches import How, Patch
from tests.support.versions import vllm_is_at_least

OF_ASCEND = [patch for patch in Patch if patch.owner.startswith("vllm_ascend")]
OF_VLLM = [patch for patch in Patch if patch not in OF_ASCEND]


def has(owner, attribute):
    """Whether the owner has it, gives it to its instances, or looks it up on a model by name."""
    if hasattr(owner, attribute):
        return True
    definitions = owner.__mro__ if inspect.isclass(owner) else [owner]
    sources = [inspect.getsource(each) for each in definitions if getattr(each, "__module__", "") != "builtins"]
    return any(re.search(rf'self\.{attribute}\b[^=\n]*= |"{attribute}"', source) for source in sources)


def assert_holds(patch):
    owner = patch.resolve_owner()
    if patch.how is How.ADDED:  # an engine may have added it already, so only vLLM's own source can tell
        assert patch.attribute not in inspect.getsource(owner)
    elif patch.since and not vllm_is_at_least(patch.since):
        assert not has(owner, patch.attribute)
    else:
        assert has(owner, patch.attribute) and not has(owner, f"{patch.attribute}_renamed")
