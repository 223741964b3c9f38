"""A worker extension that records lookup, in an engine that does not know its draft's architecture."""

from graph_proposer.engine import stock
from tests.ascend.support import watched  # noqa: F401  # lets stock read host tensors while it captures
from tests.support.lookup_recorder import LookupRecorder

stock.architecture_of = lambda model: None


class HandedOver(LookupRecorder):
    pass
