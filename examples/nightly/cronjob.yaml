# The image is built from examples/docker/trainer.Dockerfile. The volume holds nightly.yaml,
# the schema, the logs and the store.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ffm-retrain
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      # A refused candidate (3) or a bad day (4) needs a person, not another try.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {containerName: retrain, operator: In, values: [3, 4]}
      template:
        spec:
          restartPolicy: Never
          # On SIGTERM, ffm waits up to two minutes for a remote job to be cancelled.
          terminationGracePeriodSeconds: 150
          securityContext: {fsGroup: 1000}
          containers:
            - name: retrain
              image: ffm-trainer:0.2.0
              command: [sh, -c]
              args:
                - exec ffm retrain --config /clicks/nightly.yaml --date "$(date -u -d yesterday +%F)"
              resources:
                # Models, checkpoints and records from an object store pass through /tmp.
                requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 20Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - {name: clicks, mountPath: /clicks}
          volumes:
            - name: clicks
              persistentVolumeClaim: {claimName: clicks}
