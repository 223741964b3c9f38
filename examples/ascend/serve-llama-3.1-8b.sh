#!/usr/bin/env bash
# Llama-3.1-8B-Instruct on one NPU. MODEL and HEAD may name local folders, and further arguments go to vllm serve.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1
exec vllm serve "${MODEL:-meta-llama/Llama-3.1-8B-Instruct}" --host 127.0.0.1 --max-model-len 32768 \
  --speculative-config '{"method": "graph_eagle3", "model": "'"${HEAD:-yuhuili/EAGLE3-LLaMA3.1-Instruct-8B}"'",
                         "num_speculative_tokens": 5}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' "$@"
