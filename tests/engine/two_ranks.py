"""A server of two data-parallel ranks, whose drafts are held to those of a single rank."""

import asyncio

import torch

from tests.engine import controls
from tests.engine.harness import MAX_MODEL_LEN, K, Run, engine, run_workload
from tests.engine.live import text

REQUESTS = [(text(length, length), count) for length, count in ((K + 1, 14), (14, 12), (70, 8), (31, 9), (1, 10))]


def save_recording(worker, folder):
    """Saves this rank's record in a file, since a call to data-parallel ranks returns only the first one's result."""
    worker.trials = getattr(worker, "trials", set()) | {worker.model_runner.speculator.proposer.control.trial}
    recording = controls.report(worker) | {"trials": len(worker.trials)}
    torch.save(recording, f"{folder}/{worker.parallel_config.data_parallel_index}.recording")


class Pair:
    """A server of two ranks, and a single rank of stock's to hold it to."""

    def __init__(self, folder, target, draft, method, options, requests=REQUESTS, has_experts=True, **settings):
        from vllm import AsyncEngineArgs

        self.folder, self.runner, self.requests, self.served = folder, asyncio.Runner(), requests, 0
        with engine(target, draft, method, **settings) as llm:
            self.stock = run_workload(llm, [requests])
        speculative = {"method": f"graph_{method}", "model": draft, "num_speculative_tokens": K}
        self.arguments = AsyncEngineArgs(
            target,
            data_parallel_size=2,
            enable_expert_parallel=has_experts,
            speculative_config=speculative | {"speculator_options": {"backend": "replay", "buckets": [1, 3]} | options},
            worker_extension_cls="tests.engine.recorder.Recorder",
            skip_tokenizer_init=True,
            dtype="float32",
            max_model_len=MAX_MODEL_LEN,
            max_num_seqs=5,
            max_num_batched_tokens=40,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=8 << 20,
            **settings,
        )

    def __enter__(self):
        from vllm import AsyncLLMEngine

        async def start():
            return AsyncLLMEngine.from_engine_args(self.arguments)

        self.llm = self.run(start(), 300)
        self.run(self.llm.collective_rpc("skip_first_checks"))
        return self

    def __exit__(self, *error):
        async def stop():  # inside the loop, which has to close its sockets
            self.llm.shutdown()

        with self.runner:
            self.run(stop())

    def run(self, work, seconds=120):
        return self.runner.run(asyncio.wait_for(work, seconds))

    def on_workers(self, function, *args):
        self.run(self.llm.collective_rpc("call", args=(f"{function.__module__}:{function.__name__}", *args)))

    def serve(self, *waves, is_sound=True):
        """A wave lists each request's index and rank. Holds every draft to stock's, and returns each rank's record."""
        from vllm import SamplingParams

        texts = {}

        async def answer(index, rank):
            (prompt, count), self.served = self.requests[index], self.served + 1
            name, sampling = str(self.served), SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
            *_, last = [output async for output in self.llm.generate(prompt, sampling, name, data_parallel_rank=rank)]
            texts[name] = [*last.prompt_token_ids, *last.outputs[0].token_ids]
            assert texts[name] == self.stock.texts[str(index)]

        async def together(wave):
            await asyncio.gather(*(answer(*request) for request in wave))

        self.run(self.llm.collective_rpc("start_recording"))
        for wave in waves:
            self.run(together(wave))
        self.on_workers(save_recording, str(self.folder))
        ranks = [torch.load(self.folder / f"{rank}.recording", weights_only=False) for rank in range(2)]
        if not is_sound:
            return ranks
        expected = self.stock.drafts()
        found = Run(texts, ranks, 0).drafts(0) | Run(texts, ranks, 0).drafts(1)
        # Async scheduling may run a step past the end of a text, whose drafts would stand under the same key.
        shared = found.keys() & expected.keys() - set(map(tuple, texts.values()))
        assert len(shared) >= 0.8 * (len(found) - len(texts)) > 0 and all(
            found[text] == expected[text] for text in shared
        )
        return ranks


# One rank idle, then the other; a chunked prompt beside decodes; unequal batches, one above the largest bucket.
EVERY_KIND = [(0, 0)], [(1, 1)], [(0, 0), (1, 0), (2, 1)], [*((index, 0) for index in (0, 1, 3, 4)), (1, 1)]
