"""A head that overflows float16 accepts nothing. The log must say so, and must not blame the round."""

import pytest

from tests.engine import models
from tests.engine.live import live, metric
from tests.support.heads import random_head

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

CURE = "The draft's states are not finite, so its drafts are not accepted. float16 ends at 65,504"


def scaled(checkpoint, factors):
    return checkpoint._replace(tensors=checkpoint.tensors | {k: checkpoint.tensors[k] * x for k, x in factors.items()})


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its states reach several hundred, as a large model's do. Those of the self-check's probes stay far below."""
    return models.save(scaled(models.target(), {"model.embed_tokens.weight": 200}), tmp_path_factory.mktemp("target"))


def serve(target, folder, gain, options, **settings):
    head = models.save(scaled(random_head(**settings), {"fc.weight": gain}), folder)
    with live(target, head, options=options, dtype="float16") as server:
        server.serve()
        return server.state()


@pytest.mark.parametrize(("gain", "warnings"), [(1, 0), (400, 1)])
def test_on_real_states_with_no_option_set(target, tmp_path, log, gain, warnings):
    assert serve(target, tmp_path, gain, {}) == ("replay", "", "passed", [1, 4])
    assert log.text.count(CURE) == log.text.count("--dtype bfloat16") == warnings


def test_audits_that_cannot_judge_are_counted(target, tmp_path):
    before = metric("audits_total")
    serve(target, tmp_path, 400, {"audit": 1})
    assert set(metric("audits_total") - before) == {("skipped",)}


def test_under_a_hand_over(target, tmp_path, log):
    assert serve(target, tmp_path, 400, {}, logit_scale=-1.0)[0] == "stock" and log.text.count(CURE) == 1


def test_on_the_probes_too(target, tmp_path, log):
    assert serve(target, tmp_path, 60_000, {})[0] == "stock"
    assert log.text.count(CURE) == 1 and "own states are not finite" in log.text and "off by" not in log.text
