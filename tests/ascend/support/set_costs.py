"""A worker extension that records lookup, in an engine whose adaptive verification goes by set costs."""

from types import SimpleNamespace

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests.engine.adaptive import set_costs
from tests.support.lookup_recorder import LookupRecorder

GPUModelRunner.profile_adaptive_verification = lambda runner: set_costs(SimpleNamespace(model_runner=runner), 0.05)


class SetCosts(LookupRecorder):
    pass
