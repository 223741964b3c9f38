# Prometheus alert rules for vLLM servers that use graph-proposer. docs/operating.md says what to do about each.
groups:
  - name: graph-proposer
    rules:
      - alert: GraphProposerSteppedDown
        # Not hand-overs or settings that turn graphs off, which the operator chose.
        expr: graph_proposer_self_check{result=~"stepped_down|failed"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} drafts in a slower way than was asked for."
          description: The start-up log says why, on a line with "steps down". The text is not affected.

      - alert: GraphProposerGraphRetired
        # It stays retired until the next start, and so does this alert.
        expr: graph_proposer_audits_total{result="mismatch"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} retired a graph that differed from eager."
          description: The log names the bucket. Its batches pad to the next one, or run eagerly, until a restart.

      - alert: GraphProposerEagerRounds
        expr: |
          sum without (reason) (rate(graph_proposer_fallbacks_total{reason=~"oversize_batch|no_graphs"}[10m]))
            / (
              sum without (reason) (rate(graph_proposer_fallbacks_total{reason=~"oversize_batch|no_graphs"}[10m]))
                + (
                  sum without (bucket) (rate(graph_proposer_replays_total[10m]))
                    or 0 * graph_proposer_captures_total
                )
            ) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} drafts over a tenth of its rounds with no graph."
          description: Add a bucket as large as --max-num-seqs. If there is no graph at all, graph_proposer_backend says why.

      - alert: GraphProposerAcceptanceFell
        # The first position does not change with k. The last line waits for enough drafts to judge by.
        expr: |
          sum by (model_name) (rate(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[15m]))
            / sum by (model_name) (rate(vllm:spec_decode_num_verified_tokens_per_pos_total{position="0"}[15m]))
          < 0.75 * (
            sum by (model_name) (rate(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[1d] offset 1h))
              / sum by (model_name) (rate(vllm:spec_decode_num_verified_tokens_per_pos_total{position="0"}[1d] offset 1h))
          )
          and sum by (model_name) (increase(vllm:spec_decode_num_drafts_total[15m])) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} accepts a quarter fewer drafts than it did over the last day."
          description: The traffic, the target's weights or the head has changed. Run graph-proposer tune on recent prompts.
