"""A small vLLM platform for machines with no accelerator, so that real vLLM runs in tests and demos.

It drives vLLM's GPU model runner on CPU tensors, with Triton interpreted. It is not an inference engine.
"""

import os


def activate() -> str | None:
    """The platform plugin's entry point, which every vLLM process calls."""
    if os.environ.get("GRAPH_PROPOSER_HOST") != "1":
        return None
    import torch

    # vLLM disables a Triton that has no driver, unless the list of visible devices is empty.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    # By default, vLLM and gloo listen on the machine's outward address, with no authentication.
    address = os.environ["VLLM_HOST_IP"] = os.environ.get("VLLM_HOST_IP") or "127.0.0.1"
    # A user who names any other address wants ranks on other machines.
    if address.startswith("127.") or address in ("::1", "localhost"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # The engine calls both at shutdown, and both raise without an accelerator.
    for name in ("empty_cache", "empty_host_cache"):
        setattr(torch.accelerator, name, lambda: None)
    return "graph_proposer.host.platform.HostPlatform"
