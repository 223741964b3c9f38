"""What an update of the draft's weights costs: vLLM's load of them, and the refresh of our copies that follows."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from graph_proposer.cli.report import Case
from graph_proposer.cli.timing import Stopwatch


@torch.inference_mode()
def time_update(speculator: Any, stopwatch: Stopwatch, rounds: int) -> Case:
    heads = speculator.proposer.lifecycle.state.heads
    file = Path(speculator.draft_model_config.model, "model.safetensors")
    # They start on the device, as a transport leaves them, so that no disk or bus slows the load and flatters us.
    weights = [(name, tensor.to(speculator.device)) for name, tensor in load(file.read_bytes()).items()]
    contenders = {
        "load_weights": lambda: heads.module.model.load_weights(weights),
        "our refresh": lambda: heads.have_moved() or heads.refresh(),
    }
    return Case("update of the draft", stopwatch.take_turns(contenders, rounds)[0], None)
