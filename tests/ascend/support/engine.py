"""Runs real vllm-ascend engines, each in a process of its own. All fork from one that has done the slow imports.

A job is an LLM's settings. With no NPU, its "chip" says which vllm-ascend takes itself to be built for, and each chip
has a process to fork from. A job leaves NAME.log in the test's folder, and NAME.pickle if it succeeds.
"""

import atexit
import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout, suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from tests.ascend.support.examples import example_settings, serve_settings
from tests.ascend.support.no_device import HAS_NPU, import_torch_npu

K, MAX_MODEL_LEN, VOCAB = 3, 256, 256
GREEDY = {"temperature": 0}
JOB_SECONDS = 1800 if HAS_NPU else 400
DEFAULTS = {
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "max_model_len": MAX_MODEL_LEN,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.8,  # the tests' own process holds some
    "kernel_config": {"enable_jit_warmup": False},
    "worker_extension_cls": "tests.ascend.support.recorder.Recorder",
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [1, 4]},
}


def workload():
    """(prompt, max_tokens): one token, a decode that crosses a block's edge, and a prompt of several chunks."""
    rng = random.Random(0)
    return [(rng.choices(range(VOCAB), k=length), count) for length, count in ((1, 14), (122, 12), (150, 8))]


def _self_check():
    """Its result, as /metrics has it."""
    from prometheus_client import REGISTRY

    samples = (each for metric in REGISTRY.collect() if metric.name.endswith("_self_check") for each in metric.samples)
    return next((sample.labels["result"] for sample in samples if sample.value), None)


def _time_rounds(llm, batch_sizes, prompt_len, new_tokens):
    from vllm import SamplingParams

    rng, params = random.Random(0), SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    llm.collective_rpc("start_timing")
    for size in batch_sizes:
        length = min(prompt_len, 2**16 // size)  # so that the largest batch fits in the cache too
        prompts = [{"prompt_token_ids": rng.choices(range(VOCAB), k=length)} for _ in range(size)]
        llm.generate(prompts, params, use_tqdm=False)
    seconds = pickle.loads(llm.collective_rpc("timings")[0])
    return {size: seconds.get(size, []) for size in batch_sizes}


def serve(llm, requests, sampling=GREEDY):
    """Each request's id -> its prompt and answer."""
    from vllm import SamplingParams

    prompts = [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt, _ in requests]
    params = [SamplingParams(**sampling, max_tokens=count, ignore_eos=True) for _, count in requests]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return {output.request_id: [*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs}


def generate(settings):
    from tests.ascend.support.parallel import create_llm

    settings = DEFAULTS | settings
    first = settings.pop("first", None)  # a method of the recorder
    requests = settings.pop("requests", None) or workload()
    sampling, judged = settings.pop("sampling", None) or GREEDY, settings.pop("judged", False)
    then = settings.pop("then", None)  # a function of sequels.py
    timed = settings.pop("timed", None)  # (batch sizes, prompt length, new tokens)
    for name in settings.pop("planted", ()):
        getattr(import_module("tests.ascend.support.planted"), name)()
    if not HAS_NPU:
        settings["worker_cls"] = "tests.ascend.support.worker.CpuNpuWorker"
        settings["compilation_config"] |= {"mode": 0}  # compiling the target needs CANN
    llm = create_llm(settings)
    try:
        for method in filter(None, [first, "start_recording"]):
            llm.collective_rpc(method)
        texts = serve(llm, requests, sampling)
        return {
            "texts": texts,
            "sampling": sampling,
            "ranks": [pickle.loads(report) for report in llm.collective_rpc("recording")],
            "self_check": _self_check(),
            "shortfalls": llm.collective_rpc("shortfalls", args=(texts,))[0] if judged else None,
            "seconds": _time_rounds(llm, *timed) if timed else None,
            "then": then and getattr(import_module("tests.ascend.support.sequels"), then)(llm),
        }
    finally:
        llm.llm_engine.engine_core.shutdown()


def _check(arguments, path):
    """Runs `graph-proposer check` as a user would, in a process that leaves nothing behind for the engine."""

    def run():
        from graph_proposer.cli import main

        with open(path, "w") as report, redirect_stdout(report):
            main(["check", *arguments, "--json"])

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return json.loads(path.read_text())


def run_job(settings, stem):
    os.chdir(stem.parent)
    os.environ["VLLM_CACHE_ROOT"] = str(stem.parent)
    with open(f"{stem}.log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.environ.update(settings.pop("environment", {}))
    foretold = {}
    if arguments := settings.pop("serve", None):  # those of `vllm serve`
        foretold["check"] = _check(arguments, Path(f"{stem}.json"))
        if settings.pop("only_check", False):
            Path(f"{stem}.pickle").write_bytes(pickle.dumps(foretold))
            return
        settings |= serve_settings(arguments)
    if "example" in settings:
        settings |= example_settings(settings.pop("example"), settings.pop("model"), settings.pop("head"))
    asked = {"ranks_asked_for": settings.get("tensor_parallel_size", 1)}
    settings |= settings.pop("overrides", {})
    Path(f"{stem}.pickle").write_bytes(pickle.dumps(generate(settings) | asked | foretold))


def main(tests, chip):
    import_torch_npu()
    if not HAS_NPU:
        from tests.ascend.support import cpu_engine

        cpu_engine.prepare(chip)
    processes = multiprocessing.get_context("spawn" if HAS_NPU else "fork")  # a fork saves importing again
    with suppress(EOFError):  # the tests are over
        while True:
            job = processes.Process(target=run_job, args=tests.recv())
            job.start()
            job.join(JOB_SECONDS)
            if job.is_alive():  # such as a replay that waits for an update
                job.kill()
            tests.send("ended")


@cache
def _connect(chip):
    """To a process that runs `main` until this one ends."""
    stack = ExitStack()
    atexit.register(stack.close)
    folder, (ours, its) = stack.enter_context(tempfile.TemporaryDirectory()), multiprocessing.Pipe()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.getenv("PYTHONPATH")])),
        "ASCEND_PROCESS_LOG_PATH": folder,
        "VLLM_CACHE_ROOT": folder,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn" if HAS_NPU else "fork",
    }
    if not HAS_NPU:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HOME": folder}  # vLLM keeps Triton only with no devices
    with its:  # vllm-ascend writes into the working directory and the home folder
        command = sys.executable, "-m", __name__, str(its.fileno()), chip
        stack.enter_context(subprocess.Popen(command, env=environment, cwd=folder, pass_fds=[its.fileno()]))
    return stack.enter_context(ours)


def run_engines(jobs, folder):
    """Returns a function from a job's name to its result, with its log under "log". The first such call runs it."""
    import torch_npu

    @cache
    def run(name):
        torch_npu.npu.empty_cache()
        settings = dict(jobs[name])
        connection = _connect(settings.pop("chip", "A2"))
        connection.send((settings, folder / name))
        connection.recv()

    def result(name, fails=False):
        run(name)
        log, saved = (folder / f"{name}.log").read_text(), folder / f"{name}.pickle"
        if fails:
            assert not saved.exists()
            return {"log": log}
        assert saved.exists(), f"the engine {name!r} failed or hung:\n{log[-6000:]}"
        return pickle.loads(saved.read_bytes()) | {"log": log}

    return result


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), chip=sys.argv[2])
