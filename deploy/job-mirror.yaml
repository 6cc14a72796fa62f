# A training Job with no persistent volume. Its checkpoints outlast the pod in a bucket.
# The trainer's image needs ckptd, which is on no package index: copy a checkout into the image, and run
# `pip install ./CHECKOUT` there. It needs Python 3.11 or later. If the image has an older one, as those built on
# Ubuntu 22.04 have, give ckptd a Python and a virtual environment of its own, and link its command into the PATH.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 20
  # The next pod starts only once this one has sent its last save.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # An eviction or a lost node does not count against backoffLimit.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Bad settings, or checkpoints of which none is usable: another try cannot help.
      - action: FailJob
        onExitCodes: {containerName: trainer, operator: In, values: [2, 4]}
  template:
    spec:
      restartPolicy: Never
      # The trainer's last save, and then its upload, which goes on for as long as this allows.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: trainer:1
          command: [ckptd, exec, /checkpoints/run, --watch, --resume-flag=--resume_from_checkpoint, --]
          args: [python, hf_trainer.py, /checkpoints/run]
          env:
            - {name: CKPTD_MIRROR, value: "s3://bucket/runs/train"}
            - {name: CKPTD_MIRROR_KEEP_LATEST, value: "3"}
            - {name: CKPTD_KEEP_LATEST, value: "2"}
            # Below the volume's sizeLimit, at which the pod would be evicted.
            - {name: CKPTD_BUDGET, value: 400GiB}
            - {name: CKPTD_LOG_FORMAT, value: json}
          # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION. A service account's role works too.
          envFrom:
            - secretRef: {name: mirror-credentials}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          emptyDir: {sizeLimit: 500Gi}
