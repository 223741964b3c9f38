#!/usr/bin/env bash
# Qwen3-32B on four NPUs. MODEL and HEAD may name local folders, and further arguments go to vllm serve.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1
exec vllm serve "${MODEL:-Qwen/Qwen3-32B}" --host 127.0.0.1 -tp 4 --max-model-len 4096 \
  --speculative-config '{"method": "graph_eagle3", "model": "'"${HEAD:-AngelSlim/Qwen3-32B_eagle3}"'",
                         "num_speculative_tokens": 4, "draft_tensor_parallel_size": 1}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' "$@"
