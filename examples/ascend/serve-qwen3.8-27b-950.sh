#!/usr/bin/env bash
# Qwen3.8-27B on one Ascend 950, with weights and KV cache in MXFP8 and the settings of vllm-ascend's tutorial.
# MODEL may name a local folder, and further arguments go to vllm serve.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_USE_MODELSCOPE=True
export HCCL_BUFFSIZE=512 PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
exec vllm serve "${MODEL:-Eco-Tech/Qwen3.8-27B-w8a8c8-mxfp8}" --host 127.0.0.1 \
  --quantization ascend --kv-cache-dtype mxfp8 --gpu-memory-utilization 0.85 --enable-prefix-caching \
  --max-num-seqs 32 --max-model-len 262144 --max-num-batched-tokens 16384 \
  --speculative-config '{"method": "graph_qwen3_5_mtp", "num_speculative_tokens": 3}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1,'"$(seq -s, 4 4 128)"']}' \
  --additional-config '{"enable_cpu_binding": true, "enable_flashcomm1": true}' "$@"
