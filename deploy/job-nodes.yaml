# A training Job on four nodes with no shared volume. Each pod sends its share of a save to the bucket.
# The trainer's image needs ckptd, as job-mirror.yaml explains.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # This only gives each pod a name, by which torchrun finds the first.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # When one pod fails, the trainers of the others fail too, so each restart counts four times.
  backoffLimit: 80
  # The next pod starts only once this one has sent its last share.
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
      subdomain: train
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
          # ckptd takes its rank from JOB_COMPLETION_INDEX, which Kubernetes sets.
          command: [ckptd, exec, /checkpoints/run, --nodes=4, --resume-flag=--resume_from_checkpoint, --]
          args: [torchrun, --nnodes=4, --nproc-per-node=8, --master-addr=train-0.train, hf_trainer.py, /checkpoints/run]
          env:
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: CKPTD_MIRROR, value: "s3://bucket/runs/train"}
            - {name: CKPTD_MIRROR_KEEP_LATEST, value: "3"}
            - {name: CKPTD_KEEP_LATEST, value: "2"}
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
        # It must hold one whole save, and three of this pod's shares.
        - name: checkpoints
          emptyDir: {sizeLimit: 500Gi}
