#!/usr/bin/env bash
# Serves SmolLM2-135M-Instruct with the example head, on a machine with no accelerator. Arguments go to `vllm serve`.
set -euo pipefail
cd "$(dirname "$0")"

export GRAPH_PROPOSER_HOST=1
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
export VLLM_WORKER_MULTIPROC_METHOD=fork # halves the start-up

# The revision is the one that the head was trained for.
exec vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --revision 12fd25f77366fa6b3b4b768ec3050bf629380bac \
  --host 127.0.0.1 --dtype float32 --max-model-len 2048 --max-num-seqs 4 \
  --speculative-config '{"method": "graph_eagle3", "model": ".", "num_speculative_tokens": 3}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [1, 4]}' \
  "$@"
