"""A proposer with a cache of its own, and no vLLM."""

import torch

from graph_proposer.families.eagle3.maths import Eagle3
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.operators.portable import Operators
from graph_proposer.round.stepwise import StepwiseRound
from tests.support.heads import weights_of

MAX_NUM_REQS = 10


def vllm_cache(blocks, block_size, kv_heads, dim, **where):
    """Keys and values [blocks, block_size, kv_heads, dim], as strided views of vLLM's layout."""
    return torch.empty(blocks, kv_heads, block_size, 2 * dim, **where).transpose(1, 2).chunk(2, -1)


class Rig:
    def __init__(
        self,
        checkpoint,
        k,
        backend=None,
        buckets=(),
        *,
        dtype=torch.float32,
        device="cpu",
        block_size=16,
        allocate=vllm_cache,
        reader=GatherReader,
        operators=None,
        window=None,
        head=None,
    ):
        self.checkpoint, self.k, self.block_size = checkpoint.to(device, dtype), k, block_size
        self.dtype, self.device, self.window = dtype, device, window
        config = checkpoint.config
        self.max_model_len = config["max_position_embeddings"]
        self.max_blocks = -(-self.max_model_len // block_size)
        shape = 1 + MAX_NUM_REQS * self.max_blocks, block_size, config["num_key_value_heads"], config["head_dim"]
        self.keys, self.values = allocate(*shape, dtype=dtype, device=device)
        self.wipe()
        self.head = head or Eagle3(weights_of(self.checkpoint), operators or Operators())
        readers = reader(self.keys, self.values)
        readers = readers if isinstance(readers, list) else [readers]
        sizes = {"k": k, "max_num_reqs": MAX_NUM_REQS, "max_blocks": self.max_blocks, "window": window}
        self.dispatcher = Dispatcher(StepwiseRound(self.head, readers, **sizes))
        if backend is not None:
            dummy_run(self.dispatcher, backend, buckets, show_progress=False)

    def propose(self, batch, num_drafts=None, prefill=None):
        return self.dispatcher.propose(batch, self.dispatcher.plan(batch.progress, num_drafts), prefill)

    def wipe(self):
        """NaN in every slot, so that reading one that was never written shows."""
        self.keys.fill_(torch.nan)
        self.values.fill_(torch.nan)

    def cache(self):
        """A copy, [slots, key | value, kv_heads, dim], with the null block blanked."""
        cache = torch.stack([self.keys.cpu(), self.values.cpu()], 2).flatten(0, 1).double()
        cache[: self.block_size] = torch.nan
        return cache
