"""Scores one setting of graph_eagle3 against stock's eagle3, ngram and suffix, in tokens for a unit of cost.

A request's step costs 1, each draft that it verifies c, and each step of the head 0.06. On an accelerator, c is about
0.01 for one request and 0.15 for 32. The counts come from the engines, so they are the same on every device.
"""

import argparse
import gc
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from acceptance import HERE, REVISIONS, TARGET, as_text
from recorded_target import RecordedTarget

HEAD_STEP = 0.06
SETTING = {"head_steps": 1, "lookup": 3, "history": "shared"}
EVERY_K = {"eagle3": [1, 2, 3], "ngram": [1, 3, 7, 15], "suffix": [1, 2, 3, 5, 7, 11, 15, 23]}
FEW_K = {"eagle3": [2], "suffix": [7, 15]}
ADAPTIVE_K = {"eagle3": [2], "suffix": [23]}  # vLLM trims a long draft, so only a head's cost limits k
MIX = "mix"

CountsByKind = dict[str, Counter[str]]


class Contender(NamedTuple):
    method: str
    k: int
    options: dict[str, Any] | None = None
    adaptive_at: float | None = None  # the c that adaptive verification is given, if it is on

    @property
    def head_steps(self) -> int:
        return (self.options or {}).get("head_steps", self.k) if self.method.endswith("eagle3") else 0

    def score(self, counts: Counter[str], c: float) -> float:
        return counts["tokens"] / (counts["steps"] * (1 + HEAD_STEP * self.head_steps) + c * counts["verified"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", default=HERE / "mixed_prompts.jsonl", help="JSON Lines of prompt and category")
    parser.add_argument("--count", type=int, help="take only so many prompts")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=4, help="requests at a time")
    parser.add_argument("-c", type=float, nargs="+", default=[0.01, 0.15], help="the costs of a verified draft")
    parser.add_argument("-k", type=int, default=15, help="our k")
    parser.add_argument("--options", type=json.loads, default=SETTING, help="our speculator_options, as JSON")
    parser.add_argument("--rivals", type=json.loads, default=EVERY_K, help="each method's values of k, as JSON")
    parser.add_argument("--adaptive-rivals", type=json.loads, default=ADAPTIVE_K, help="the same, run adaptively")
    parser.add_argument("--short", action="store_true", help="few prompts, few rivals and one cost, for the demo")
    parser.add_argument("--live", action="store_true", help="run the target in every engine, which takes far longer")
    if parser.parse_args().short:
        parser.set_defaults(count=18, max_tokens=64, batch=2, c=[0.01], rivals=FEW_K, adaptive_rivals={})
    return parser.parse_args()


@contextmanager
def engine(contender: Contender, args: argparse.Namespace) -> Iterator[Any]:
    from vllm import LLM

    is_adaptive = contender.adaptive_at is not None
    speculative = {"method": contender.method, "num_speculative_tokens": contender.k}
    speculative |= {"enable_adaptive_verification": is_adaptive}
    if contender.head_steps:
        speculative |= {"model": str(HERE)}
    if contender.method == "ngram":  # with the lengths that lookup takes
        speculative |= {"prompt_lookup_min": 2, "prompt_lookup_max": 8}
    if contender.options is not None:  # every backend gives the same drafts, and this one compiles nothing
        speculative |= {"speculator_options": {"backend": "replay"} | contender.options}
    llm = LLM(
        TARGET,
        revision=REVISIONS[TARGET],
        dtype="float32",
        max_model_len=512,
        max_num_seqs=args.batch,
        kv_cache_memory_bytes=args.batch << 25,
        enable_prefix_caching=False,
        enforce_eager=not is_adaptive,
        disable_log_stats=False,
        use_tqdm_on_load=False,
        per_request_spec_decode_metrics="summary",
        speculative_config=speculative,
    )
    try:
        if is_adaptive:
            llm.collective_rpc(set_costs, args=(contender,))
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def set_costs(worker: Any, contender: Contender) -> None:
    """vLLM adds a cost by the number of requests to one by the number of tokens, and extends both in a line."""
    c = contender.adaptive_at
    by_requests = [(size, size * (1 + HEAD_STEP * contender.head_steps - c)) for size in (1, 2)]
    by_tokens = [(size, size * c) for size in (1, 2)]
    worker.model_runner.adaptive_verification.set_cost_curves(by_requests, by_tokens)


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        with open(args.prompts, encoding="utf-8") as file:
            self._records = [json.loads(line) for line in file][: args.count]
        self._target = RecordedTarget()
        self.texts: set[tuple[tuple[int, ...], ...]] = set()

    def run(self, contender: Contender) -> CountsByKind:
        """Returns the counts of each kind of traffic, and of all. The first contender must have the head."""
        from vllm import SamplingParams

        args, is_first = self._args, not self.texts
        gc.collect()  # the last engine. vLLM would also collect a dozen times, which takes longer than the prompts do
        with patch.object(gc, "collect"), engine(contender, args) as llm:
            if not args.live:
                llm.collective_rpc(self._target.record if is_first else self._target.play_back)
            prompts = [as_text(llm.get_tokenizer(), each["prompt"], opened=False) for each in self._records]
            outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=args.max_tokens), use_tqdm=False)
        self.texts.add(tuple(tuple(output.outputs[0].token_ids) for output in outputs))

        counts: CountsByKind = defaultdict(Counter)
        for record, output in zip(self._records, outputs, strict=True):
            (answer,) = output.outputs
            self._target.keep_answer(output.prompt_token_ids, answer.token_ids)
            counts[record["category"]] += _counts_of(answer)
        return counts | {MIX: sum(counts.values(), Counter())}


def _counts_of(answer: Any) -> Counter[str]:
    """The prompt's step gives the first token. Every later step gives its accepted drafts and one token more."""
    metrics, tokens = answer.spec_decode_metrics, len(answer.token_ids) - 1
    accepted = sum(length * steps for length, steps in enumerate(metrics.histogram))
    steps = max(sum(metrics.histogram), tokens - accepted)  # vLLM does not count a step that had no drafts
    return Counter(tokens=tokens, steps=steps, verified=metrics.num_verified_tokens)


def compare(
    title: str, c: float, rivals: dict[Contender, CountsByKind], ours: Contender, runs: dict[str, CountsByKind]
) -> None:
    print(f"\n{title}\n{'traffic':11}{'the best rival':28}{'its score':>9}", *(f"{name:>15}" for name in runs))
    for kind in next(iter(runs.values())):
        scores = {each: each.score(counts[kind], c) for each, counts in rivals.items()}
        best = max(scores, key=scores.__getitem__)
        name = f"{best.method}, k = {best.k}{', adaptive' if best.adaptive_at else ''}"
        ratios = [ours.score(counts[kind], c) / scores[best] for counts in runs.values()]
        print(f"{kind:11}{name:28}{scores[best]:9.2f}", *(f"{ratio:14.2f}x" for ratio in ratios), flush=True)


def main() -> None:
    args = parse_arguments()
    os.environ.update(GRAPH_PROPOSER_HOST="1", VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    ours, race = Contender("graph_eagle3", args.k, args.options), Race(args)

    def run_all(values_of_k: dict[str, list[int]], adaptive_at: float | None) -> dict[Contender, CountsByKind]:
        contenders = [Contender(method, k, None, adaptive_at) for method in values_of_k for k in values_of_k[method]]
        return {each: race.run(each) for each in contenders}

    rivals = run_all(args.rivals, adaptive_at=None)
    fixed = race.run(ours)
    print(f"Ours is graph_eagle3 with k = {ours.k} and {json.dumps(ours.options)}.")
    print(f"Stock's methods ran with these values of k: {json.dumps(args.rivals)}.")
    for c in args.c:
        adaptive = race.run(ours._replace(adaptive_at=c))
        compare(f"At c = {c}:", c, rivals, ours, {"ours": fixed, "ours, adaptive": adaptive})
        if adaptive_rivals := run_all(args.adaptive_rivals, adaptive_at=c):
            title = "If stock may verify adaptively too:"
            compare(title, c, rivals | adaptive_rivals, ours, {"ours, adaptive": adaptive})
    if args.live:
        print("\nAll engines wrote the same text." if len(race.texts) == 1 else "\nThe engines' texts differ.")


if __name__ == "__main__":
    main()
