#!/usr/bin/env bash
# Qwen3.5-397B-A17B in MXFP4 on eight Ascend 950 NPUs, with the settings of vllm-ascend's tutorial.
# MODEL may name a local folder, and further arguments go to vllm serve.
set -euo pipefail
export VLLM_NO_USAGE_STATS=1 VLLM_USE_MODELSCOPE=True VLLM_ASCEND_ENABLE_PREFETCH_MLP=1
export HCCL_BUFFSIZE=400 HCCL_INTRA_ROCE_ENABLE=0 HCCL_OP_EXPANSION_MODE=AIV
exec vllm serve "${MODEL:-Eco-Tech/Qwen3.5-397B-A17B-w4a4-mxfp4}" --host 127.0.0.1 \
  --tensor-parallel-size 8 --enable-expert-parallel --distributed-executor-backend mp --async-scheduling \
  --quantization ascend --gpu-memory-utilization 0.90 --enable-prefix-caching \
  --max-num-seqs 128 --max-model-len 133000 --max-num-batched-tokens 8192 \
  --speculative-config '{"method": "graph_qwen3_5_mtp", "num_speculative_tokens": 3}' \
  --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' \
  --additional-config '{"enable_cpu_binding": true, "enable_fused_mc2": 1, "enable_flashcomm1": true}' "$@"
