# Everything in the pack that you may want to tune. The idle, start-up and busy limits are not
# here: each job sets its own, and exports the ones in force.
groups:
  - name: hang-exporter-thresholds
    rules:
      # Each alert's runbook_url is this base, the alert's name and ".md".
      - record: hang:runbooks
        expr: vector(1)
        labels: {base: rules/runbooks/}

      # Proof of a hang must have lasted this long. The watcher takes stacks in the meantime.
      - record: hang:threshold:proof_seconds
        expr: vector(3.5)
      # A page waits for its line until the job has made no progress for this long.
      - record: hang:threshold:site_seconds
        expr: vector(8)
      # A watcher is silent after two of its usual intervals and this long.
      - record: hang:threshold:grace_seconds
        expr: vector(10)

      # A straggler spends less than this fraction of the median rank's time in collectives...
      - record: hang:threshold:straggler_ratio
        expr: vector(0.5)
      # ...and costs the median rank at least this share of its time.
      - record: hang:threshold:straggler_cost
        expr: vector(0.1)
      # A run has slowed down below this fraction of its usual steps a second.
      - record: hang:threshold:slowdown_ratio
        expr: vector(0.7)
      # This many restarts in 30 minutes are a loop.
      - record: hang:threshold:restarts
        expr: vector(3)
      # A dump function is stuck if it was busy for this long in the last 3 minutes, and still is.
      - record: hang:threshold:dump_seconds
        expr: vector(60)
