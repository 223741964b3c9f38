"""A small vLLM platform for machines with no accelerator, so that real vLLM runs in tests and demos.

It drives vLLM's GPU model runner on CPU tensors, with Triton interpreted. It is not an inference engine.
"""

import os


def activate() -> str | None:
    """The platform plugin's entry point, which every vLLM process calls."""
    if os.environ.get("GRAPH_PROPOSER_HOST") != "1":
        return None
    import torch

    # vLLM keeps a Triton that has no driver only while the device list is empty.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    # The engine calls both at shutdown, and both raise without an accelerator.
    for name in ("empty_cache", "empty_host_cache"):
        setattr(torch.accelerator, name, lambda: None)
    return "graph_proposer.host.platform.HostPlatform"
