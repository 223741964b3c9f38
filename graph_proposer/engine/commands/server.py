"""The server whose speed `tune` predicts."""

from typing import Any

from graph_proposer.engine.commands.serve_line import ServeLine, prefill_only_setting
from graph_proposer.families import PREFIX


class Server:
    def __init__(self, line: ServeLine, config: Any) -> None:
        """`config` is the line's VllmConfig. A server that `tune` cannot measure is refused."""
        spec, limits = config.speculative_config, config.scheduler_config
        if config.parallel_config.data_parallel_size > 1:
            raise ValueError(
                "tune measures one engine, and each has a batch of its own. Leave out --data-parallel-size."
            )
        if spec.rejection_sample_method == "synthetic":
            raise ValueError('tune measures acceptance, and "rejection_sample_method": "synthetic" makes it up.')
        if setting := prefill_only_setting(spec):
            raise ValueError(f'An engine with "{setting}" makes no drafts. Give tune the flags of the decode instance.')
        self.line = line
        self.config = config
        # Its --speculative-config, with our method. The method comes first in the line that `tune` prints.
        self.speculative: dict[str, object] = {"method": None} | line.speculative | {"method": PREFIX + spec.method}
        self.k: int = config.num_speculative_tokens
        self.is_block_draft: bool = spec.speculator_config.parallel_drafting
        draft = spec.draft_model_config  # `suffix` has none
        self.num_mtp_modules: int = (draft and getattr(draft.hf_config, "n_predict", None)) or 1
        self.max_model_len: int = config.model_config.max_model_len
        self.max_num_seqs: int = limits.max_num_seqs
        self.largest_batch: int = limits.max_num_active_seqs or limits.max_num_seqs
        # A new k takes this many rounds to pass the steps that pipeline stages and async scheduling keep in flight.
        self.settling_rounds: int = max(config.max_concurrent_batches, 2) + 1
