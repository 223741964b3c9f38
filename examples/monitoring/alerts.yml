# Prometheus alert rules for vLLM servers that use graph-proposer. docs/monitoring.md explains each.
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
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} retired a graph or a round that drafted wrongly."
          description: The log says which, and what drafts in its place until a restart. The text is not affected.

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

      # Each server's first drafts over the last half hour. Unlike later ones, their acceptance does not change with k.
      - record: instance:first_drafts_accepted:increase30m
        expr: sum by (model_name, instance) (increase(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[30m]))
      - record: instance:first_drafts_verified:increase30m
        expr: sum by (model_name, instance) (increase(vllm:spec_decode_num_verified_tokens_per_pos_total{position="0"}[30m]))

      - alert: GraphProposerAcceptanceLow
        # This one needs no peers and no history, so it guards a first replica. Fewer than 1,000 drafts are not judged.
        expr: |
          instance:first_drafts_accepted:increase30m / (instance:first_drafts_verified:increase30m > 1000) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} accepts under a tenth of its first drafts."
          description: Speculation cannot pay at this rate. Do not roll it out. Run graph-proposer check on its settings.

      - record: instance:first_drafts_accepted:increase5m
        expr: sum by (model_name, instance) (increase(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[5m]))
      - record: instance:first_drafts_verified:increase5m
        expr: sum by (model_name, instance) (increase(vllm:spec_decode_num_verified_tokens_per_pos_total{position="0"}[5m]))

      - alert: GraphProposerBelowPeers
        # A server's peers are the model's other servers, whatever they draft with. A change of traffic moves them too.
        # The short window spares a server that started after such a change, which its peers' long window still holds.
        expr: |
          instance:first_drafts_accepted:increase30m / (instance:first_drafts_verified:increase30m > 1000)
            < 0.6 * (
              sum by (model_name) (instance:first_drafts_accepted:increase30m)
                - on (model_name) group_right instance:first_drafts_accepted:increase30m
            ) / (
              sum by (model_name) (instance:first_drafts_verified:increase30m)
                - on (model_name) group_right instance:first_drafts_verified:increase30m
              > 1000
            )
          unless
          instance:first_drafts_accepted:increase5m / instance:first_drafts_verified:increase5m
            > 0.8 * (
              sum by (model_name) (instance:first_drafts_accepted:increase5m)
                - on (model_name) group_right instance:first_drafts_accepted:increase5m
            ) / (
              sum by (model_name) (instance:first_drafts_verified:increase5m)
                - on (model_name) group_right instance:first_drafts_verified:increase5m
            )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} accepts far fewer drafts than its peers."
          description: If it gets the same traffic as they do, its head or its settings are at fault. Do not roll it out.

      - record: model_name:first_drafts_accepted:ratio1d
        expr: |
          sum by (model_name) (rate(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[1d] offset 1h))
            / sum by (model_name) (rate(vllm:spec_decode_num_verified_tokens_per_pos_total{position="0"}[1d] offset 1h))
      - record: model_name:first_drafts_accepted:ratio30m
        expr: |
          sum by (model_name) (instance:first_drafts_accepted:increase30m)
            / (sum by (model_name) (instance:first_drafts_verified:increase30m) > 1000)
      - record: instance:running_for_2h:count
        expr: |
          count by (model_name, instance) (
            resets(vllm:spec_decode_num_drafts_total[2h]) == 0 and vllm:spec_decode_num_drafts_total offset 2h
          )

      - alert: GraphProposerAcceptanceFell
        # A rollout that has reached every server leaves no peers, so this one looks at the day before.
        # If the servers that were not restarted have fallen too, the traffic has changed, and that is no fault.
        # The last line catches a collapse with no restart, as after a bad weight update.
        expr: |
          (
            model_name:first_drafts_accepted:ratio30m < 0.75 * model_name:first_drafts_accepted:ratio1d
            unless
              sum by (model_name) (instance:first_drafts_accepted:increase30m and instance:running_for_2h:count)
                / sum by (model_name) (instance:first_drafts_verified:increase30m and instance:running_for_2h:count)
              < 0.9 * model_name:first_drafts_accepted:ratio1d
          )
          or model_name:first_drafts_accepted:ratio30m < 0.25 * model_name:first_drafts_accepted:ratio1d
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} accepts fewer drafts than over the last day, and traffic does not explain it."
          description: Look at what the last rollout or weight update changed. Run graph-proposer tune on recent prompts.

      - alert: GraphProposerMetricsMissing
        # Without these series the other alerts cannot fire. The lines find, in order: a target that prometheus.yml
        # labels as ours and that has no series of ours, a server without vLLM's, and one engine of a server without ours.
        # The wait is long enough for a large model to start.
        expr: |
          count by (instance) (
            (up{drafter="graph-proposer"} unless on (instance) graph_proposer_captures_total)
            or (graph_proposer_captures_total unless on (instance) vllm:spec_decode_num_drafts_total)
            or (
              vllm:spec_decode_num_drafts_total and on (instance) graph_proposer_captures_total
                unless on (instance, engine) graph_proposer_captures_total
            )
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks the metrics that the other alerts need."
          description: >-
            The server is down, its method has no graph_, it runs with --disable-log-stats, or an engine is in a Ray
            cluster or on a headless node.
