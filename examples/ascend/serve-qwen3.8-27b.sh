#!/usr/bin/env bash
# Qwen3.8-27B in W8A8 on two A2 or A3 NPUs, with the settings of vllm-ascend's tutorial. The MTP head is in the model.
# MODEL may name a local folder, and further arguments go to vllm serve.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_USE_MODELSCOPE=True
export HCCL_BUFFSIZE=512 HCCL_OP_EXPANSION_MODE=AIV PYTORCH_NPU_ALLOC_CONF=expandable_segments:True
exec vllm serve "${MODEL:-Eco-Tech/Qwen3.8-27B-w8a8}" --host 127.0.0.1 --tensor-parallel-size 2 \
  --quantization ascend --dtype bfloat16 --gpu-memory-utilization 0.85 --enable-prefix-caching \
  --max-num-seqs 32 --max-model-len 262144 --max-num-batched-tokens 16384 \
  --speculative-config '{"method": "graph_qwen3_5_mtp", "num_speculative_tokens": 3}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1,'"$(seq -s, 4 4 128)"']}' \
  --additional-config '{"enable_cpu_binding": true}' "$@"
