"""Lookup in a running engine. Every row's drafts are the plain rule's, or else the head's own."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from graph_proposer.round import devices
from graph_proposer.serving.options import Options
from tests.engine import models
from tests.engine.adaptive import ADAPTIVE, set_costs
from tests.engine.deepseek import deepseek_v3, plain_attention
from tests.engine.families import FAMILIES
from tests.engine.harness import K, run_workload
from tests.engine.heads import HEADS
from tests.engine.images import IMAGE, SETTINGS, START, target as target, waves
from tests.engine.live import greedy, live, metric, text
from tests.engine.long_lookups import long_engine
from tests.engine.models import save
from tests.engine.preemption import SMALL_CACHE, was_preempted
from tests.engine.sampling import CHI_SQUARE_LIMIT, PROBABILISTIC, TEMPERATURE, chi_square
from tests.engine.wiring import strict_engine
from tests.support.inside import settings_with
from tests.support.lookup import looked_up

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]


def quoting(generate, seeds, answer=12):
    """Prompts whose answers come in them already, in pieces, so that some lookups are right and some are wrong."""
    starts = [text(3 + seed % 5, seed) for seed in seeds]
    outputs = generate([(start, greedy(answer)) for start in starts])
    answers = [list(output.outputs[0].token_ids) for output in outputs]
    return [start + each[:7] + text(2) + each[9:] + start for start, each in zip(starts, answers, strict=True)]


def split_by_the_rule(run, shortest=2):
    """Checks the rows that lookup answers. Returns how many they are, and the run with the others' drafts alone."""
    count, proposals = 0, []
    for proposal in run.report["proposals"]:
        whole, length = run._text(proposal), proposal.start + len(proposal.states) + 1
        if length > len(whole):  # async scheduling runs a step past a request's end
            proposal = proposal._replace(drafts=[])
        elif proposal.drafts and (expected := looked_up(whole[:length], K, shortest)):
            assert proposal.drafts == expected
            count, proposal = count + 1, proposal._replace(drafts=[])
        proposals.append(proposal)
    return count, run._replace(ranks=[run.report | {"proposals": proposals}])


def assert_follows_the_rule(run):
    count, others = split_by_the_rule(run)
    assert count >= 5
    others.assert_matches_reference(HEADS["some"])


class TestUnderTheScheduler:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(folders):
        settings = {"async_scheduling": True, "max_num_seqs": 4, "max_num_batched_tokens": 24} | SMALL_CACHE
        with live(folders["target"], folders["some"], options={"lookup": 2, "strict": True}, **settings) as server:
            yield server

    def test_chunked_prefill_and_preemption(self, server):
        prompts = [text(9, seed) + each for seed, each in enumerate(quoting(server.generate, range(5)))]
        run = server.serve([(prompt, greedy(30)) for prompt in prompts])
        assert was_preempted(run) and min(map(len, prompts)) > 24
        assert_follows_the_rule(run)

    def test_prefix_hits(self, server):
        """What matches lies in the blocks that are not computed again."""
        (prompt,) = quoting(server.generate, [0])
        run = server.serve(*[[(prompt + text(32, 7) + text(n, n) + prompt[:3], greedy(24))] for n in (1, 2, 3)])
        assert run.cached_tokens >= 64
        assert_follows_the_rule(run)

    def test_nothing_passes_between_requests(self, server):
        """Each slot first holds the very text that the next request in it will write, and so do its neighbours."""
        starts = [text(3, 50)] * 4
        (whole, *_) = server.serve([(start, greedy(24)) for start in starts]).texts.values()
        server.serve([(text(30, seed) + whole, greedy(1)) for seed in range(4)])
        before = metric("lookup_rows_total")
        run = server.serve([(start, greedy(18)) for start in starts])
        assert split_by_the_rule(run)[0] == 0 and metric("lookup_rows_total") == before
        run.assert_matches_reference(HEADS["some"])

    def test_vllm_is_asked_to_keep_the_tokens_on_the_device(self, server, monkeypatch):
        spec = server.speculator.vllm_config.speculative_config
        assert spec.speculator_config.prefer_dense_token_history
        monkeypatch.setattr(spec, "speculator_options", {"lookup": "false"})
        assert not spec.speculator_config.prefer_dense_token_history

    def test_kernels_that_fail_step_down(self, server, monkeypatch, log):
        from graph_proposer.kernels.lookup import torch_lookup, triton_lookup

        ours = server.speculator.proposer.lookup
        monkeypatch.setattr(ours, "kernels", torch_lookup)
        proposer, platform = server.speculator.proposer, server.speculator.platform
        monkeypatch.setattr(proposer.setup, "settings", settings_with(server.speculator, backend="replay"))
        with monkeypatch.context() as meanwhile:
            meanwhile.setitem(devices.DEVICES, "cpu", platform.device._replace(is_accelerator=True))
            meanwhile.setattr(triton_lookup, "look_up", lambda search, rows: None)
            proposer.load()
        server.set_up_again()
        assert server.state()[:3] == ("replay", "kernels", "stepped_down")
        assert ours.kernels is torch_lookup and "steps down to plain torch for lookup" in log.text
        assert ours.use_triton() is None
        assert ours.kernels is triton_lookup
        assert_follows_the_rule(server.serve([(prompt, greedy(30)) for prompt in quoting(server.generate, range(4))]))


@pytest.mark.parametrize("async_scheduling", [True, False])
def test_the_counter_has_the_drafts_that_vllm_counts_as_verified(folders, async_scheduling):
    """So their share is right for answers of any length, however they end. Every prompt has each token in it."""
    settings = {"async_scheduling": async_scheduling, "disable_log_stats": False, "max_model_len": 288}
    longer = {"max_position_embeddings": 288}
    pair = [
        save(each._replace(config=each.config | longer), Path(folders["target"]).parent / f"long {name}")
        for name, each in (("target", models.target()), ("head", HEADS["none"]))
    ]
    with live(*pair, options={"lookup": 1, "buckets": [6]}, max_num_batched_tokens=288, **settings) as server:

        def counts():
            (verified,) = (x.value for x in server.llm.get_metrics() if x.name == "vllm:spec_decode_num_drafts")
            return metric("lookup_rows_total").total(), verified

        prompts = [[*range(models.VOCAB), 7, 7, 7, 7, 7, last] for last in range(5)]
        answers = [output.outputs[0].token_ids for output in server.generate([(x, greedy(8)) for x in prompts])]
        by_length = [greedy(count) for count in range(1, 6)]
        by_token = [greedy(20, stop_token_ids=[answer[index]]) for index, answer in enumerate(answers)]
        for endings in (by_length, by_token):
            before = counts()
            server.generate(list(zip(prompts, endings, strict=True)))
            looked_up_rows, verified = (now - then for now, then in zip(counts(), before, strict=True))
            assert looked_up_rows == verified > 0


def test_under_a_hand_over(tmp_path):
    folder, _ = deepseek_v3().save(tmp_path)
    with plain_attention(), live(folder, None, "graph_mtp", {"lookup": 3}) as server:
        requests = [(prompt, greedy(32)) for prompt in quoting(server.generate, range(6))]
        assert server.state()[0] == "stock"
        run = server.serve(requests)
        server.speculator.proposer.lookup = None
        plain = server.serve(requests)
    count, others = split_by_the_rule(run, shortest=3)
    ours, theirs = others.drafts(), plain.drafts()
    shared = ours.keys() & theirs.keys() - set(map(tuple, run.texts.values()))  # a round may run past the end
    assert count >= 4 and len(shared) >= 10 and list(run.texts.values()) == list(plain.texts.values())
    assert [ours[each] for each in shared] == [theirs[each] for each in shared]


def test_an_images_placeholders_are_never_proposed(target):
    """The prompt ends as the text before its image does. Then a request with the same tokens as text takes the slot."""
    prompt = waves()[1][0][0]
    prompt["prompt_token_ids"] += [30, 31]
    with strict_engine(target, None, "graph_mtp", options={"lookup": 1}, max_num_seqs=1, **SETTINGS) as llm:
        (first,) = run_workload(llm, [[(prompt, 1)]]).texts.values()
        prompt["prompt_token_ids"][8] = first[-1]
        with_image = run_workload(llm, [[(prompt, 5)]])
        (tokens,) = (each[:-4] for each in with_image.texts.values())
        as_text = run_workload(llm, [[(tokens[:-1], 5)]])
    assert looked_up(tokens, K, 1) == [START, IMAGE, IMAGE] == as_text.drafts()[tuple(tokens)]
    assert IMAGE not in with_image.drafts()[tuple(tokens)]


@pytest.mark.parametrize(
    ("is_token", "ends"), [(None, [1, 1, 1, 1, 1, 0]), ([True, True, True, False, True], [0, 0, 1, 1, 0, 0])]
)
def test_where_a_prompt_of_embeddings_bars_a_match(is_token, ends):
    from graph_proposer.engine.step import read_new_request
    from graph_proposer.serving.lookup.drafter import barred_ends

    fields = {"prefill_token_ids": [0] * 6, "prompt_embeds": torch.zeros(5, 4), "mm_features": []}
    fields |= {"req_id": "a", "prompt_len": 5, "sampling_params": None}
    request = read_new_request(0, SimpleNamespace(prompt_is_token_ids=is_token, **fields), max_length=9)
    assert barred_ends(request.find_placeholders(), k=2).tolist() == ends


LONG = {"lookup": 2, "head_steps": 1, "history": "shared"}
BY_BLOCK = {"rejection_sample_method": "block", "num_speculative_tokens_per_batch_size": [[1, 3, K], [4, 6, 2]]}


@pytest.mark.parametrize(
    ("options", "speculative", "handed_over", "least_replaced"),
    [
        pytest.param(LONG, ADAPTIVE, False, 10, id="appended, with adaptive verification"),
        pytest.param({"lookup": 1}, {}, False, 60, id="replaced", marks=pytest.mark.soak),
        pytest.param(LONG, BY_BLOCK, True, 10, id="appended to stock's, verified by block", marks=pytest.mark.soak),
    ],
)
def test_sampled_text_follows_the_targets_distribution(tmp_path, options, speculative, handed_over, least_replaced):
    """A prompt holds each token that the target likes, so most searches find a match of one token."""
    from transformers import AutoModelForCausalLM

    pair = FAMILIES["EAGLE"]()
    folders = [
        save(each._replace(config=each.config | {"max_position_embeddings": 208}), tmp_path / name)
        for name, each in zip(("target", "head"), pair[1:], strict=True)
    ]
    model = AutoModelForCausalLM.from_pretrained(folders[0])
    prompt = [7]
    while len(prompt) < 180:
        ranked = model(torch.tensor([prompt[-4:]])).logits[0, -1].argsort(descending=True).tolist()
        prompt.append(next(token for token in ranked if token not in prompt))

    def score(llm, count):
        prompts = [{"prompt_token_ids": [*prompt, random.Random(seed).choice(prompt)]} for seed in range(count)]
        settings = [greedy(17, temperature=TEMPERATURE, seed=seed) for seed in range(count)]
        outputs = llm.generate(prompts, settings, use_tqdm=False)
        texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
        return chi_square(lambda _: model(torch.tensor(texts), logits_to_keep=20), [each[-20:] for each in texts])

    count = 30 if handed_over else 12  # at a k of 2 fewer drafts are appended, so a bias takes longer to show
    options = {"head_steps": None, "buckets": [6]} | options
    speculative = PROBABILISTIC | {"num_speculative_tokens": K} | speculative
    before = metric("lookup_rows_total").total()
    with long_engine(*folders, "graph_eagle", options, speculative, handed_over=handed_over, max_model_len=208) as llm:
        if ADAPTIVE.items() <= speculative.items():
            llm.collective_rpc(set_costs, args=(0.01,))
        assert score(llm, count) < CHI_SQUARE_LIMIT and metric("lookup_rows_total").total() - before > least_replaced
        (lookup,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.proposer.lookup)
        lookup.search = lookup.search._replace(logits=None)  # replaces the drafts, and leaves the head's logits
        assert score(llm, count) > CHI_SQUARE_LIMIT


@pytest.mark.parametrize(("given", "shortest"), [(True, 4), ("True", 4), (1, 1), ("5", 5), (False, None), (None, None)])
def test_the_option(given, shortest):
    assert Options.parse({"lookup": given}).lookup == shortest


@pytest.mark.parametrize("given", [{"head_steps": "2"}, {"history": " Scoped"}])
def test_the_parts_of_lookup_turn_it_on(given):
    assert (Options.parse(given).lookup, Options.parse(given | {"lookup": 2}).lookup) == (4, 2)


BAD_OPTIONS = [
    ({"lookup": 0}, "must be true, false or"),
    ({"lookup": "on"}, "not 'on'"),
    ({"lookup": 65}, "limit is 64"),
    ({"head_steps": 0}, "head_steps must be a positive"),
    ({"history": True}, "history must be 'scoped' or 'shared'"),
    ({"history": "shared", "lookup": "False"}, "history needs lookup"),
]


@pytest.mark.parametrize(("given", "message"), BAD_OPTIONS)
def test_a_bad_option(given, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(given)
