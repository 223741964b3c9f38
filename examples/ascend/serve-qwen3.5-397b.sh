#!/usr/bin/env bash
# Qwen3.5-397B-A17B in W8A8 on sixteen A3 NPUs, with the settings of vllm-ascend's tutorial.
# That sets enforce_eager on the draft, so our round has no graphs. Remove that key to get them.
# MODEL may name a local folder, and further arguments go to vllm serve.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_USE_MODELSCOPE=True
export HCCL_BUFFSIZE=1024 HCCL_OP_EXPANSION_MODE=AIV
exec vllm serve "${MODEL:-Eco-Tech/Qwen3.5-397B-A17B-w8a8-mtp}" --host 127.0.0.1 \
  --tensor-parallel-size 16 --enable-expert-parallel \
  --quantization ascend --gpu-memory-utilization 0.90 --enable-prefix-caching \
  --max-num-seqs 128 --max-model-len 133000 --max-num-batched-tokens 16384 \
  --speculative-config '{"method": "graph_qwen3_5_mtp", "num_speculative_tokens": 3, "enforce_eager": true}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' \
  --additional-config '{"enable_cpu_binding": true, "enable_fused_mc2": 1, "enable_flashcomm1": true}' "$@"
