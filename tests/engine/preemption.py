"""Makes vLLM's scheduler preempt a request, and tells whether it did."""

# Ten blocks hold any one request, and not three long ones.
SMALL_CACHE = {"num_gpu_blocks_override": 11, "scheduler_reserve_full_isl": False}


def was_preempted(run):
    proposals = run.report["proposals"]
    starts = [[p.start for p in proposals if p.request_id == name] for name in {p.request_id for p in proposals}]
    return any(positions != sorted(positions) for positions in starts)
