# ckptd run -c config.yaml
# Each key also works as a variable (CKPTD_KEEP_LATEST=3) or a flag (--set keep.latest=3).
# docs/configuration.md has them all. `ckptd doctor -c config.yaml` checks this file against the disk.

watch:
  - path: /data/runs              # runs are found at any depth
  #   mirror: {to: "s3://bucket/runs", keep: {latest: 3}, limit: 200MB/s}
  # - path: ~/experiments         # an entry may override any key down to `hooks`
  #   keep: {latest: 1}

# With no rule here, nothing is ever deleted. Rules only keep, and they count for each series.
keep:
  latest: 3
  best: 2
  metric: "eval_loss:min"
  # every_steps: 10000
  # every: 1d                     # the first save of each day
  # within: 6h                    # all within this time of the newest
  # unscored: true                # wait for every score, however late
  # spread: true                  # older saves at ever wider spacing

# With a threshold, surplus saves stay as history until their room is needed.
disk:
  min_free: 100GiB                # or 10%
  # budget: 2TiB                  # for a quota

# guard: true                     # keep the last good save out of reach of the trainer's own rotation
# archive: {to: /data/archive, every_steps: 10000}
# ignore: [data/, "*.npz"]        # never scanned, and no reason to refuse a first start
# scores: eval.csv                # a CSV or JSON Lines log in each run

# hooks:
#   - when: best
#     run: [rclone, copy, "{checkpoint}", "store:best/{step}"]
#     timeout: 1h

# status_file: /run/ckptd/status.json
# metrics_file: /var/lib/node_exporter/ckptd.prom
# report_file: /data/report.html
# read_limit: 500MB/s
