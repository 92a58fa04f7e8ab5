# Prometheus alert rules for saltgate. They expect the scrape job to be named "saltgate".
# Each expression ends in its threshold.
groups:
  - name: saltgate
    rules:
      - alert: SaltgateDown
        expr: up{job="saltgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          description: Minions that start now may be unable to sign in. Check the service and its log.

      - alert: SaltgateRestarting
        expr: changes(process_start_time_seconds{job="saltgate"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} started {{ $value }} times in 30 minutes"
          description: Look in the log for why it stops, and in the kernel's for a lack of memory.

      # Connections are taken out, so a growing fleet is quiet. A single step leaves the window
      # before the wait is over, so only lasting growth fires. The same goes for memory.
      - alert: SaltgateDescriptorGrowth
        expr: >-
          3600 * (deriv(process_open_fds{job="saltgate"}[1h])
          - deriv(saltgate_connections{job="saltgate"}[1h])) > 5
        for: 90m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gains {{ $value | humanize }} descriptors an hour"
          description: They are not minion connections. List /proc/PID/fd and report the leak.

      - alert: SaltgateDescriptorsLow
        expr: process_open_fds{job="saltgate"} / process_max_fds{job="saltgate"} > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its descriptors"
          description: At the limit, idle minions are disconnected to make room. Raise the hard limit.

      - alert: SaltgateMemoryGrowth
        expr: >-
          3600 * deriv(process_resident_memory_bytes{job="saltgate"}[2h])
          / process_resident_memory_bytes{job="saltgate"} > 0.02
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} grows by {{ $value | humanizePercentage }} an hour"
          description: Unless connections or keys are growing too, report the leak.

      # A minion that hangs up is no sign of overload: overdue work expires before it does so.
      - alert: SaltgateShedding
        expr: rate(saltgate_shed_total{job="saltgate", cause!="abandoned"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping sign-ins: {{ $labels.cause }}"
          description: This has outlasted a storm. Look for a flood, a slow disk or too few cores.

      - alert: SaltgateSlowSignIns
        expr: >-
          histogram_quantile(0.99,
          rate(saltgate_sign_in_duration_seconds_bucket{job="saltgate"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "p99 of sign-ins on {{ $labels.instance }} is {{ $value | humanizeDuration }}"
          description: A long queue wait means too few cores. Otherwise suspect the key store's disk.

      - alert: SaltgateDeniedKeys
        expr: increase(saltgate_sign_ins_total{job="saltgate", outcome="denied"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was offered another key for a known id"
          description: A minion was rebuilt, or is being impersonated. The log has its id and address.

      - alert: SaltgateStoreRetries
        expr: rate(saltgate_sign_ins_total{job="saltgate", outcome="retry"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read or store keys"
          description: The log says why, such as a full disk, a damaged key or max_pending_keys.

      - alert: SaltgateDatabaseLost
        expr: saltgate_database_lost{job="saltgate"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost its database"
          description: A node tells every minion to retry, and a master accepts no new key. The log says why.

      - alert: SaltgateFault
        expr: saltgate_fault{job="saltgate"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Minions cannot sign in, enrol or return jobs on {{ $labels.instance }}: {{ $labels.cause }}"
          description: Run saltgate doctor there. It names the cause and the remedy.

      - alert: SaltgateFailedSignIns
        expr: increase(saltgate_sign_ins_total{job="saltgate", outcome="failed"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not build a reply"
          description: The fault is the server's, and the log has the error.

      - alert: SaltgateWorkerRestarts
        expr: increase(saltgate_worker_restarts_total{job="saltgate"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} survived a panic: {{ $labels.worker }}"
          description: Service goes on. Report the log's "a bug" line.

      - alert: SaltgateRsaFault
        expr: saltgate_rsa_faults_total{job="saltgate"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} got a wrong result from vector RSA"
          description: It was not sent, and AWS-LC has taken over. Suspect the processor or its memory.

      - alert: SaltgateReloadRefused
        expr: increase(saltgate_reloads_total{job="saltgate", result="refused"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its new settings"
          description: The old ones stand, but the next start may fail. Run saltgate config check.

      - alert: SaltgateLockedOut
        expr: increase(saltgate_sign_ins_total{job="saltgate", outcome=~"bad_token|too_old"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Minions may be locked out of {{ $labels.instance }}: {{ $labels.outcome }}"
          description: They know another master key, or their Salt is too old. Run saltgate minions --locked-out.

      # The rules from here on have data only in front of a master.
      - alert: SaltgateNotAnswering
        expr: >-
          saltgate_mode{job="saltgate", mode="answer"}
          - ignoring(mode) saltgate_answering{job="saltgate"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} should answer sign-ins, and passes them to the master"
          description: Minions get in, but only at the master's speed. Run saltgate doctor there.

      # While all sign-ins are passed, SaltgateNotAnswering says so.
      - alert: SaltgateLeftToMaster
        expr: >-
          saltgate_left_to_master{job="saltgate"}
          * ignoring(cause) group_left saltgate_answering{job="saltgate"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} leaves some sign-ins to the master: {{ $labels.cause }}"
          description: Those minions get in at the master's speed. Run saltgate doctor there.

      - alert: SaltgateShadowDisagrees
        expr: increase(saltgate_shadow_disagreements_total{job="saltgate"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The master disagreed with {{ $labels.instance }} in shadow mode"
          description: Do not switch to answering until you know why. Run saltgate doctor there.

      # A restart of the master loses a few replies, and leaves the window before the wait is over.
      - alert: SaltgateRelayDrops
        expr: >-
          rate(saltgate_relay_dropped_total{job="saltgate", cause=~"queue_full|unanswered"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests through {{ $labels.instance }} keep getting no reply: {{ $labels.cause }}"
          description: Job returns may be lost. Look at the master's log and its load.

      - alert: SaltgateRelayHolds
        expr: saltgate_relay_requests{job="saltgate"} > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests on {{ $labels.instance }} wait for the master"
          description: The master is too slow for its minions. Look for a slow pillar, or raise worker_threads.

      - alert: SaltgateLeaseLost
        expr: saltgate_lease_lost{job="saltgate"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The redirect on {{ $labels.instance }} sends no minion to saltgate"
          description: Minions go to the master, or its port is held closed. Run saltgate doctor there.

      - alert: SaltgateEventBacklog
        expr: saltgate_bus_backlog{job="saltgate"} > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} events on {{ $labels.instance }} wait for the master's bus"
          description: Reactors hear of sign-ins late. Look for minions that sign in again and again.

      - alert: SaltgateEventsLost
        expr: rate(saltgate_dropped_bus_events_total{job="saltgate"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The master's bus keeps missing events from {{ $labels.instance }}"
          description: Reactors do not hear of some sign-ins. Look at the master's log.
