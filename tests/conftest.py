import os
from pathlib import Path

from hypothesis import HealthCheck, settings

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and a forked worker that used more threads would hang
if not Path("/dev/nvidiactl").exists():  # before anything imports Triton, which reads this once
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LONGEST_FILES = "test_example.py", "test_engine.py", "test_parity.py"


def pytest_collection_modifyitems(items):
    """Workers take whole files in this order. With the quick ones last, neither waits long for the other."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name not in LONGEST_FILES, item.path not in slow))
