groups:
  - name: ckptd
    rules:
      - alert: CkptdNextSaveWillNotFit
        expr: ckptd_volume_next_save_fits == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The next checkpoint will not fit on {{ $labels.volume }}"
      - alert: CkptdDiskTargetMissed
        expr: ckptd_volume_missing_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "What must be kept on {{ $labels.volume }} does not fit under its threshold"
      - alert: CkptdDiskFullSoon
        expr: ckptd_volume_full_in_seconds < 6 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.volume }} will be full within six hours"
      - alert: CkptdAbsent
        expr: absent(ckptd_heartbeat_timestamp_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No ckptd is reporting"
      - alert: CkptdNotScanning
        expr: time() - ckptd_volume_last_scan_timestamp_seconds > 900
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.volume }} has not been scanned for a quarter of an hour"
      - alert: CkptdNoGoodSave
        expr: |
          time() - ckptd_series_last_good_timestamp_seconds > 3 * ckptd_series_interval_seconds
          and ckptd_series_live == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has had no good checkpoint for three intervals"
      - alert: CkptdDamage
        expr: ckptd_problems{code=~"corrupt|nonfinite|unreadable|no-good-save"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A checkpoint is {{ $labels.code }}; see `ckptd status`"
      - alert: CkptdStalled
        expr: ckptd_problems{code="stalled"} > 0
        labels: {severity: page}
        annotations:
          summary: "A run has stopped saving; see `ckptd status`"
      - alert: CkptdSuspect
        expr: ckptd_series_suspect_step
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} may have diverged at step {{ $value }}; see `ckptd status`"
      - alert: CkptdMirrorUnreachable
        expr: ckptd_problems{code="mirror-unreachable"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A mirror does not answer, or refuses ckptd; see `ckptd status`"
      - alert: CkptdMirrorBehind
        expr: |
          ckptd_mirror_behind_seconds and ckptd_mirror_current == 0
          and on (instance) ckptd_problems{code="mirror-behind"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Losing the disk of {{ $labels.run }} would cost {{ $value | humanizeDuration }} of training"
      - alert: CkptdReloadRejected
        expr: ckptd_problems{code="reload-rejected"} > 0
        labels: {severity: warning}
        annotations:
          summary: "ckptd refused its new config, and runs on the old one"
      - alert: CkptdManyDeletions
        expr: |
          increase(ckptd_volume_deleted_checkpoints_total[1h])
          > 20 + 5 * increase(ckptd_volume_deleted_checkpoints_total[1d] offset 1h) / 24
        labels: {severity: warning}
        annotations:
          summary: "Far more checkpoints than usual are being deleted on {{ $labels.volume }}"
