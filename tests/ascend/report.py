"""For the first person with an NPU: python -m tests.ascend.report RESULTS.xml REPORT.md

Times our `propose` beside stock's, and writes that with the tests' outcomes into one file to attach to an issue.
Only names and numbers go in. Paths, host names, prompts and error messages, which may hold any of those, do not.
"""

import os
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from tests.ascend.support.engine import K, run_engines
from tests.ascend.support.no_device import HAS_NPU, import_torch_npu

METHODS = {"stock": "eagle3", "ours": "graph_eagle3"}
BATCH_SIZES, PROMPT_LEN, NEW_TOKENS = ((1, 8, 32, 256), 2048, 256) if HAS_NPU else ((1, 2), 8, 8)


def jobs(folder):
    """On MODEL and HEAD if they are set. Otherwise on a tiny pair, which shows the cost of launches alone."""
    from tests.ascend.support import models

    if "MODEL" in os.environ and "HEAD" in os.environ:
        target, head = (os.path.abspath(x) if os.path.exists(x) else x for x in map(os.environ.get, ("MODEL", "HEAD")))
        sizes = {"tensor_parallel_size": int(os.environ.get("TP", 1)), "kv_cache_memory_bytes": None}
    else:
        target = models.save(models.target_like("Qwen3ForCausalLM"), folder / "target")
        head, sizes = models.save(models.head(), folder / "head"), {"kv_cache_memory_bytes": 1 << 30}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": BATCH_SIZES}
    common = sizes | {"model": target, "dtype": "auto", "max_model_len": 4096, "max_num_batched_tokens": 4096}
    common |= {"max_num_seqs": max(BATCH_SIZES), "compilation_config": graphs}
    common |= {"timed": (BATCH_SIZES, PROMPT_LEN, NEW_TOKENS), "requests": [([1], 2)]}
    return {
        name: common | {"speculative_config": {"method": method, "model": head, "num_speculative_tokens": K}}
        for name, method in METHODS.items()
    }


def render(results, runs):
    """`runs` has each method's result, or None if its engine failed."""
    import torch_npu

    packages = ", ".join(f"{name} {version(name)}" for name in ("vllm", "vllm-ascend", "torch", "torch_npu"))
    chip = torch_npu.npu.get_device_name() if HAS_NPU else "No NPU"
    machine = f"{chip}, CANN {torch_npu.npu.utils.get_cann_version() or 'absent'}, {packages}."
    sections = ["# graph-proposer on Ascend", machine, "## Tests", _outcomes(results), "## A round", _timings(runs)]
    return "\n\n".join(sections) + "\n"


def _outcomes(results):
    if not results.exists():
        return "The tests did not finish."
    counts, failed = Counter(), []
    for case in ElementTree.parse(results).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        counts[outcome] += 1
        if outcome == "failed":
            failed.append(f"- `{case.get('classname').rpartition('.')[2]}::{case.get('name')}`")
    return "\n".join([", ".join(f"{counts[each]} {each}" for each in ("passed", "failed", "skipped")) + ".", *failed])


def _timings(runs):
    if failed := [name for name, run in runs.items() if run is None]:
        return f"The engine of {' and of '.join(failed)} did not finish."
    ranks = runs["ours"]["ranks"]
    report = ranks[0]
    parts = ", ".join(str(report.get(key)) for key in ("backend", "operators", "reader"))
    lines = [
        f"{report['target_architecture']}, hidden size {report['hidden_size']}, {len(ranks)} ranks, k = {K}.",
        f"Handed over: {report['handed_over']}." if report["handed_over"] else f"Ours ran on {parts}.",
        f"Self-check: {runs['ours']['self_check']}. Median milliseconds of `propose`, from an idle device.",
        "",
        "| batch | stock, on the host | stock, in all | ours, on the host | ours, in all | stock / ours |",
        "|---|---|---|---|---|---|",
    ]
    for size in runs["ours"]["seconds"]:
        stock, ours = ([1e3 * median(x) for x in zip(*runs[name]["seconds"][size], strict=True)] for name in METHODS)
        if stock and ours:
            lines.append(f"| {size} | {' | '.join(f'{ms:.3f}' for ms in stock + ours)} | {stock[1] / ours[1]:.2f}x |")
    return "\n".join(lines)


def main(results, destination):
    import_torch_npu()
    runs = dict.fromkeys(METHODS)
    with tempfile.TemporaryDirectory() as folder:
        result = run_engines(jobs(Path(folder)), Path(folder))
        for name in METHODS:
            try:
                runs[name] = result(name)
            except AssertionError as failure:  # it quotes the engine's log, which is for this terminal alone
                print(failure, file=sys.stderr)
    destination.write_text(render(results, runs))
    print(f"Wrote {destination}. Please attach it to an issue.")
    return None in runs.values()


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
