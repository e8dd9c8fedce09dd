# promtool test rules alerts-test.yml
rule_files: [alerts.yml]
tests:
  - name: a job that stops stepping alerts, unlike one that steps or never has
    interval: 1m
    input_series:
      - {series: 'dlaunch_steps_total{job_id="hung",instance="a"}', values: 0+60x5 300x20}
      - {series: 'dlaunch_steps_total{job_id="fine",instance="b"}', values: 0+60x25}
      - {series: 'dlaunch_steps_total{job_id="fine",instance="spare"}', values: 0x25}
      - {series: 'dlaunch_steps_total{job_id="stepless",instance="c"}', values: 0x25}
    alert_rule_test:
      - {alertname: DlaunchNoSteps, eval_time: 12m, exp_alerts: []}
      - alertname: DlaunchNoSteps
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: hung, severity: critical}
            exp_annotations: {summary: Job hung has finished no step for 10 minutes, action: dlaunch stacks hung}

  - name: a slow rank is named while it is slow, and waiting for data counts only over all ranks
    interval: 1m
    input_series:
      - {series: 'dlaunch_rank_excess_ratio{job_id="j",rank="1",cause="data"}', values: 0.38x20}
      - {series: 'dlaunch_rank_waiting_ratio{job_id="j",rank="0"}', values: 0.3x10 0.02x10}
      - {series: 'dlaunch_rank_waiting_ratio{job_id="j",rank="1"}', values: 0.02x20}
      - {series: 'dlaunch_rank_loading_ratio{job_id="j",rank="0"}', values: 0x20}
      - {series: 'dlaunch_rank_loading_ratio{job_id="j",rank="1"}', values: 0.4x20}
      - {series: 'dlaunch_rank_loading_ratio{job_id="starved",rank="0"}', values: 0.5x20}
    alert_rule_test:
      - alertname: DlaunchSlowRank
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job_id: j, rank: "1", cause: data, severity: warning}
            exp_annotations:
              summary: Rank 1 of job j has 38% more work than a usual one
              action: dlaunch profile j --ranks 1
      - {alertname: DlaunchSlowRank, eval_time: 12m, exp_alerts: []}
      - alertname: DlaunchWaitingForData
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job_id: starved, severity: warning}
            exp_annotations: {summary: Job starved waits for data 50% of the time}

  - name: failures add up over causes, but not over nodes, and planned restarts are none
    interval: 1m
    input_series:
      - {series: 'dlaunch_restarts_total{job_id="loop",instance="a",cause="oom"}', values: 0x70 1x5 2x20}
      - {series: 'dlaunch_restarts_total{job_id="loop",instance="a",cause="stall"}', values: 0x80 1x15}
      - {series: 'dlaunch_restarts_total{job_id="twice",instance="b",cause="oom"}', values: 0x70 2x25}
      - {series: 'dlaunch_restarts_total{job_id="twice",instance="c",cause="oom"}', values: 0x70 2x25}
      - {series: 'dlaunch_restarts_total{job_id="twice",instance="c",cause="planned"}', values: 0x70 9x25}
    alert_rule_test:
      - alertname: DlaunchRestartLoop
        eval_time: 90m
        exp_alerts:
          - exp_labels: {job_id: loop, severity: critical}
            exp_annotations:
              summary: Job loop has failed three times or more within an hour
              action: dlaunch status loop

  - name: an elastic job that stays smaller alerts, whatever a node that was left out says
    interval: 1m
    input_series:
      - {series: 'dlaunch_nodes{job_id="j",instance="a"}', values: 4x5 3x20}
      - {series: 'dlaunch_running{job_id="j",instance="a"}', values: 1x25}
      - {series: 'dlaunch_nodes{job_id="j",instance="b"}', values: 4x25}
      - {series: 'dlaunch_running{job_id="j",instance="b"}', values: 1x5 0x20}
    alert_rule_test:
      - {alertname: DlaunchFewerNodes, eval_time: 10m, exp_alerts: []}
      - alertname: DlaunchFewerNodes
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: j, severity: warning}
            exp_annotations: {summary: Job j has shrunk to 3 nodes}

  - name: old commits, and a silent or full store
    interval: 1m
    input_series:
      - {series: 'dlaunch_commit_age_seconds{job_id="j",instance="a"}', values: 0+60x40}
      - {series: 'dlaunch_store_silence_seconds{job_id="j",instance="a"}', values: 0.5x40}
      - {series: 'dlaunch_store_silence_seconds{job_id="j",instance="b"}', values: 0.5x30 12x10}
      - {series: 'dlaunch_store_used_bytes{job_id="j",instance="a"}', values: 90x40}
      - {series: 'dlaunch_store_limit_bytes{job_id="j",instance="a"}', values: 100x40}
    alert_rule_test:
      - {alertname: DlaunchNoCommit, eval_time: 29m, exp_alerts: []}
      - alertname: DlaunchNoCommit
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job_id: j, severity: warning}
            exp_annotations: {summary: Job j has made no commit for half an hour}
      - alertname: DlaunchStoreSilent
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job_id: j, instance: b, severity: warning}
            exp_annotations: {summary: b of job j cannot reach the store}
      - alertname: DlaunchStoreNearlyFull
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job_id: j, instance: a, severity: warning}
            exp_annotations: {summary: The store of job j is 90% full}
