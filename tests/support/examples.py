"""Where the examples are, and the environment that a user runs them in."""

import os
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m-eagle3"
DEMO = runpy.run_path(EXAMPLE / "demo.py")


def users_environment():
    """Without what the tests export, and with vllm on the path as in an activated environment."""
    exported = "VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"
    environment = {name: value for name, value in os.environ.items() if name not in exported}
    return environment | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])}


MONITORING = Path(__file__).parents[2] / "examples" / "monitoring"
