# Prometheus alert rules for jobs that run with --metrics. Set the times to suit your steps.
# Check changes with: promtool test rules alerts-test.yml
groups:
  - name: dlaunch
    rules:
      - alert: DlaunchNoSteps
        # A job that has never counted a step may have none to count.
        expr: >-
          max by (job_id) (increase(dlaunch_steps_total[10m])) == 0
          and on (job_id) max by (job_id) (dlaunch_steps_total) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} has finished no step for 10 minutes
          action: dlaunch stacks {{ $labels.job_id }}

      - alert: DlaunchSlowRank
        # A finding stands for the rest of the job, so the alert ends when the others no longer wait more.
        expr: >-
          max by (job_id, rank, cause) (dlaunch_rank_excess_ratio) > 0.1
          and on (job_id, rank)
          dlaunch_rank_waiting_ratio + 0.03 < on (job_id) group_left avg by (job_id) (dlaunch_rank_waiting_ratio)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} of job {{ $labels.job_id }} has {{ $value | humanizePercentage }} more work than a usual one
          action: dlaunch profile {{ $labels.job_id }} --ranks {{ $labels.rank }}

      - alert: DlaunchWaitingForData
        expr: avg by (job_id) (dlaunch_rank_loading_ratio) > 0.3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} waits for data {{ $value | humanizePercentage }} of the time

      - alert: DlaunchRestartLoop
        # Every node counts each restart, so nodes are not added up.
        expr: max by (job_id) (sum by (job_id, instance) (increase(dlaunch_restarts_total{cause!="planned"}[1h]))) > 2.5
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} has failed three times or more within an hour
          action: dlaunch status {{ $labels.job_id }}

      - alert: DlaunchFewerNodes
        expr: >-
          max by (job_id) (dlaunch_nodes and dlaunch_running == 1)
          < max by (job_id) (max_over_time(dlaunch_nodes[1h]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has shrunk to {{ $value }} nodes

      - alert: DlaunchNoCommit
        expr: min by (job_id) (dlaunch_commit_age_seconds) > 1800
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has made no commit for half an hour

      - alert: DlaunchStoreSilent
        expr: dlaunch_store_silence_seconds > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} of job {{ $labels.job_id }} cannot reach the store"

      - alert: DlaunchStoreNearlyFull
        expr: dlaunch_store_used_bytes / dlaunch_store_limit_bytes > 0.8
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The store of job {{ $labels.job_id }} is {{ $value | humanizePercentage }} full
