# A training Job with ckptd as a native sidecar (Kubernetes 1.29 and later).
# Build the sidecar's image from deploy/Dockerfile, and name it below as it is called in your own registry.
# The trainer's image needs ckptd, which is on no package index: copy a checkout into the image, and run
# `pip install ./CHECKOUT` there. It needs Python 3.11 or later. If the image has an older one, as those built on
# Ubuntu 22.04 have, give ckptd a Python and a virtual environment of its own, and link its command into the PATH.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 20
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
      # Shared by both containers: the trainer's last save, then ckptd's drain.
      terminationGracePeriodSeconds: 120
      securityContext:
        # One user for both, since safetensors files are readable by their owner alone.
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: ckptd
          image: ckptd:0.3.0
          restartPolicy: Always
          command: [ckptd, run, /checkpoints]
          env:
            - {name: CKPTD_KEEP_LATEST, value: "2"}
            - {name: CKPTD_KEEP_BEST, value: "1"}
            - {name: CKPTD_METRIC, value: "eval_loss:min"}
            # On an emptyDir or under a quota, use CKPTD_BUDGET: free space there is the node's.
            - {name: CKPTD_MIN_FREE, value: 10%}
            - {name: CKPTD_STATUS_FILE, value: /run/ckptd/status.json}
            - {name: CKPTD_LOG_FORMAT, value: json}
            # For Prometheus, add {name: CKPTD_LISTEN, value: "0.0.0.0:9184"}.
          # The trainer starts once this passes. A readiness probe would make the whole pod unready.
          startupProbe:
            exec: {command: [ckptd, status, --ready]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          livenessProbe:
            exec: {command: [ckptd, status, --live]}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            # A worker takes at most 60% of this, so a save that needs more cannot get the sidecar killed.
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: status, mountPath: /run/ckptd}
      containers:
        - name: trainer
          image: trainer:1
          command: [ckptd, exec, /checkpoints/run, --resume-flag=--resume_from_checkpoint, --]
          args: [python, hf_trainer.py, /checkpoints/run]
          env:
            # torchrun kills its workers 30 s after SIGTERM. Only one that has --shutdown-timeout reads this.
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "100"}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        # In memory, so that the status can be written when the disk is full.
        - name: status
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
