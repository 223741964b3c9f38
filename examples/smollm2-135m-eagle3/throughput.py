"""Tokens a second end to end, one request at a time: graph_eagle3 against another engine, taking turns."""

import argparse
import time

from acceptance import PROMPTS, start_engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=["none", "eagle3"], help="no speculation, or the stock method")
    parser.add_argument("--every", type=int, default=2, help="take every nth of the unseen prompts")
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()

    engines = {method: start_engine(method, max_num_seqs=1) for method in (args.against, "graph_eagle3")}
    from vllm import SamplingParams

    tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
    for turn, prompt in enumerate(["Warm up.", *PROMPTS[:: args.every]]):
        for method in sorted(engines, reverse=turn % 2 == 0):
            settings = SamplingParams(temperature=0, max_tokens=args.max_tokens if turn else 8)
            start = time.perf_counter()
            (output,) = engines[method].chat([{"role": "user", "content": prompt}], settings, use_tqdm=False)
            if turn:
                seconds[method] += time.perf_counter() - start
                tokens[method] += len(output.outputs[0].token_ids)
    other, ours = (tokens[method] / seconds[method] for method in engines)
    print(f"{args.against}: {other:.1f} tokens/s, graph_eagle3: {ours:.1f} tokens/s, ratio {ours / other:.2f}")


if __name__ == "__main__":
    main()
