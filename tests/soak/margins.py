"""`python -m tests.soak.margins [families] [models] [example] [memory]`: the self-check's margins, for the docs.

Every figure is an error over its tolerance. It fails on a false alarm, a missed fault, or a costly fault that passes.
"""

import os
import runpy
import sys
import tempfile
import time
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.engine import in_process, margins, subtle  # in_process selects the host platform
from tests.engine.families import FAMILIES, qwen3_next
from tests.engine.live import greedy, live

SEEDS, OUTLIER_SEEDS, MAX_COST = 20, 3, 0.03
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m-eagle3"
PLANTED = {
    "dense": margins.dense_head,
    "experts": margins.head_with_experts,
    "DFlash": partial(margins.block_draft, "dflash"),
    "DSpark": partial(margins.block_draft, "dspark"),
}
DRAFTS = PLANTED | FAMILIES | {"MTP, Qwen3-Next": qwen3_next}
failures = []


def report(name, results):
    nearness, stage = max(results)
    print(f"margin: {name}: {nearness:.2f} ({stage})", flush=True)


def sound(server, name, measure):
    results, status = [], server.speculator.proposer.status
    for seed in range(SEEDS + 2):  # with spares, since a draft that overflows in vLLM's own module is not judged
        with (
            patch.object(status, "log_step_down", wraps=status.log_step_down) as step_down,
            patch.object(status.overflow, "warn") as overflow,
        ):
            result = measure(server, seed)
        if not overflow.called:
            results.append(result)
        if causes := [call.args[0].because for call in step_down.call_args_list]:
            failures.append(f"a false alarm for {name}, seed {seed}: {causes}")
        if len(results) == SEEDS:
            return report(name, results)
    failures.append(f"only {len(results)} seeds of {name} could be judged")


def faulty(server, name, faults):
    for fault in faults:
        with pytest.MonkeyPatch.context() as monkeypatch:
            subtle.FAULTS[fault](monkeypatch)
            report(f"{name}, {fault}", [margins.nearness(server)])
        if server.state()[0] != "stock":
            failures.append(f"{fault} passed for {name}")


def families():
    for name, dtype in product(DRAFTS, ("float32", "float16", "bfloat16", "int8")):
        settings = margins.INT8 if dtype == "int8" else {"dtype": dtype}
        with (
            tempfile.TemporaryDirectory() as folder,
            margins.serving(DRAFTS[name](), Path(folder), **settings) as server,
        ):
            sound(server, f"{name}, {dtype}", margins.honest)
            if dtype != "float32":
                sound(server, f"{name}, {dtype}, outliers", partial(margins.honest, outliers=True))
            if name in PLANTED and dtype in ("bfloat16", "int8"):
                faulty(server, f"{name}, {dtype}", margins.faults_for(PLANTED[name], outliers=False))
                for seed in range(OUTLIER_SEEDS):
                    with margins.redrawn(server, seed, outliers=True):
                        faulty(server, f"{name}, {dtype}, outliers", margins.faults_for(PLANTED[name], outliers=True))


def _example():
    """The example's own script, and the folder of its target."""
    from huggingface_hub import snapshot_download

    with patch.object(sys, "path", [str(EXAMPLE), *sys.path]):
        script = runpy.run_path(str(EXAMPLE / "acceptance.py"))
    files = ["*.json", "model.safetensors", "merges.txt"]
    return script, {
        name: snapshot_download(name, revision=x, allow_patterns=files) for name, x in script["REVISIONS"].items()
    }


def _real(target, draft, method, dtype, **settings):
    sizes = {"max_model_len": 8192, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 1 << 30}
    return live(target, draft, method, dtype=dtype, **sizes | margins.NO_GRAPHS | settings)


def _peak_bytes(work):
    """Of the tensors that it allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def memory():
    """The check runs when the cache has taken all that vLLM's profile run left."""
    script, folders = _example()
    draft = next(name for name in folders if "360M" in name)
    with _real(folders[script["TARGET"]], folders[draft], "graph_draft_model", "bfloat16") as server:
        used = _peak_bytes(lambda: margins.nearness(server))
        server.speculator.proposer.lifecycle.forget_cache()  # as when vLLM profiles
        reserved = _peak_bytes(lambda: server.llm.collective_rpc(lambda worker: worker.model_runner.profile_run()))
    print(f"margin: {draft}: the check peaks at {used / 2**20:.0f} MiB, and vLLM's profile at {reserved / 2**20:.0f}")
    if used > reserved:
        failures.append("the check needs more memory than vLLM reserves")


def models():
    """Their own weights, on other probes for each seed."""

    def other_rounding(server, seed):
        with pytest.MonkeyPatch.context() as monkeypatch:
            if seed % 2:
                subtle.split_sums(monkeypatch)
                subtle.fused_rounding(monkeypatch)
            return margins.nearness(server, seed)

    script, folders = _example()
    for name, dtype in ((name, dtype) for name in folders for dtype in ("bfloat16", "float16")):
        with _real(folders[script["TARGET"]], folders[name], "graph_draft_model", dtype) as server:
            start = time.perf_counter()
            server.set_up_again()
            print(f"margin: {name}, {dtype}: the check takes {time.perf_counter() - start:.1f} s")
            sound(server, f"{name}, {dtype}", other_rounding)
            faulty(server, f"{name}, {dtype}", [x for x in subtle.FAULTS if "expert" not in x and "bias" not in x])


def example():
    """Shrinks each fault until it passes, and measures what it then costs the example head."""
    script, folders = _example()
    settings = {"skip_tokenizer_init": False, "max_num_seqs": len(script["PROMPTS"])}
    with _real(folders[script["TARGET"]], str(EXAMPLE), "graph_eagle3", "bfloat16", **settings) as server:
        chats = [[{"role": "user", "content": prompt}] for prompt in script["PROMPTS"]]
        prompts = server.llm.get_tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

        def acceptance():
            counts = server.serve([(prompt, greedy(64)) for prompt in prompts]).accepted_counts()
            return 1 + sum(counts) / len(counts)

        sound(server, "the example head", margins.nearness)
        baseline = acceptance()
        for name, plant in subtle.FAULTS.items():
            for size in (0.7**n for n in range(30) if "expert" not in name and "bias" not in name):
                with pytest.MonkeyPatch.context() as monkeypatch:
                    plant(monkeypatch, size)
                    server.set_up_again()
                    if server.state()[0] != "stock":
                        length = acceptance()
                        print(f"margin: {name} passes at {size:.3f} of its size: {length:.3f} for {baseline:.3f}")
                        if length < baseline * (1 - MAX_COST):
                            failures.append(f"{name} passes at a size that costs {1 - length / baseline:.1%}")
                        break


def main():
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
    parts = {part.__name__: part for part in (families, models, example, memory)}
    with in_process.models_import_here(), patch("gc.collect", lambda generation=2: 0):
        for name in sys.argv[1:] or parts:
            parts[name]()
    if failures:
        sys.exit("\n".join(["The self-check's soak failed:", *failures]))
    print("The self-check's soak passed.")


if __name__ == "__main__":
    main()
