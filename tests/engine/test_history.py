"""Drafts from earlier answers, and whose answers those may be."""

from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.serving.lookup import history
from tests.engine.adaptive import ADAPTIVE, set_costs
from tests.engine.live import greedy
from tests.engine.long_lookups import SHORTEST, K, long_engine, request, serve, speculator_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

SECRET = "tenant \udc80 4711"


def question(scope):
    """The head accepts nothing and the prompt holds nothing of the answer, so only history can save a step."""
    return [([200, 1], greedy(24, extra_args={"history_scope": scope}))]


def steps(llm, scope):
    return len(serve(llm, question(scope)).by_text("drafts"))


class TestScoped:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(folders):
        with long_engine(folders["target"], folders["none"], options={"history": "scoped"}) as llm:
            yield llm, steps(llm, None)

    @pytest.fixture
    def llm(self, server):
        llm, self.cold = server
        llm.collective_rpc("graph_proposer_forget_history")
        return llm

    def test_a_scope_learns_only_from_itself(self, llm, log):
        assert steps(llm, SECRET) == steps(llm, SECRET + " ") == steps(llm, "b") == self.cold
        assert steps(llm, SECRET) < self.cold / 4
        assert "4711" not in log.text + str(llm.collective_rpc("graph_proposer_metrics"))

    @pytest.mark.parametrize("scope", [None, "", 7, True, ["a"], {"a": 1}, b"a"], ids=repr)
    def test_a_request_with_no_proper_scope_shares_nothing(self, llm, scope):
        assert steps(llm, str(scope) or "a") == steps(llm, scope) == steps(llm, scope) == self.cold

    def test_other_scopes_change_no_draft_and_no_step(self, llm):
        """The others write the same text, before, between and beside."""

        def drafts_of_ours(others):
            llm.collective_rpc("graph_proposer_forget_history")
            ours = [[request(seed, "ours", prompt_length=2)] for seed in range(4)]
            waves = [
                [request(seed, scope, prompt_length=3) for scope in others] + wave for seed, wave in enumerate(ours)
            ]
            record = serve(llm, *waves)
            assert "from history" in record.assert_follows_the_rule(K, SHORTEST, capacity=history.RING_TOKENS)
            texts = list(record.texts.values())[len(others) :: len(others) + 1]
            drafts = record.by_text("drafts")
            return {text: row for text, row in drafts.items() if any(list(text) == each[: len(text)] for each in texts)}

        assert drafts_of_ours(others=[]) == drafts_of_ours(others=["b", None, "c"])

    @pytest.mark.parametrize("how", ["the stated call", "the end of the warm-up"])
    def test_forgetting(self, llm, how):
        """The second request has finished, but the worker has not heard of that."""
        assert steps(llm, "a") > steps(llm, "a")
        if how == "the stated call":
            llm.collective_rpc("graph_proposer_forget_history")
        else:
            speculator_of(llm).reset_state()
        assert (speculator_of(llm).proposer.lookup.history.ring.tokens == -1).all()
        assert steps(llm, "a") == self.cold

    def test_the_names_that_are_kept_are_bounded(self, llm, monkeypatch):
        monkeypatch.setattr(history, "MAX_SCOPES", 2)
        learned = [steps(llm, scope) < self.cold for scope in "abacab"]
        assert learned == [False, False, True, False, True, False]


def test_without_the_option_a_scope_shares_nothing(folders):
    with long_engine(folders["target"], folders["none"]) as llm:
        assert steps(llm, "a") == steps(llm, "a")


class TestShared:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(folders):
        with long_engine(folders["target"], folders["none"], "graph_eagle3", {"history": "shared"}, ADAPTIVE) as llm:
            llm.collective_rpc(set_costs, args=(0.0001,))
            yield llm

    def test_requests_that_name_no_scope_share_one(self, llm):
        first, *others = (steps(llm, scope) for scope in (None, None, "a", 7))
        assert [each < first / 3 for each in others] == [True, False, False]

    def test_on_a_device_a_round_takes_at_most_six_launches_and_no_wait(self, llm, monkeypatch):
        from graph_proposer.kernels.lookup import triton_lookup

        lookup, launches, rounds = speculator_of(llm).proposer.lookup, [], Counter()

        class Noting(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if not func.is_view and not func.__name__.startswith(("new_empty", "detach")):
                    launches.append(func.__name__)
                return func(*args, **kwargs or {})

        def watched(method):
            def run(*args):
                with forbid_host_sync(), Noting():
                    result = method(*args)
                if method.__name__ == "improve":
                    rounds[tuple(launches)] += 1
                    launches.clear()
                    result[0].zero_()  # no kernel has written these
                return result

            return run

        def note(name):
            # A device also copies the table of the finished requests.
            return lambda *_, **__: launches.extend(["copy_.default", name] if name == "keep" else [name])

        for name in ("scan", "choose", "keep"):
            monkeypatch.setattr(getattr(triton_lookup, name), "run", note(name))
        monkeypatch.setattr(lookup, "kernels", triton_lookup)
        for name in ("improve", "add_request", "requests_finished"):
            monkeypatch.setattr(lookup, name, watched(getattr(lookup, name)))
        serve(llm, [([1, 2], greedy(2 + seed % 3, extra_args={"history_scope": str(seed)})) for seed in range(14)])
        assert ("scan", "choose", "copy_.default") in rounds and max(map(len, rounds)) == 6
