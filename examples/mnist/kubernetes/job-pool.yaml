# A pool: the other pods train on while one is replaced. See docs/kubernetes.md.
# Apply network-policy.yaml and make the Secret mnist-bucket first.
apiVersion: batch/v1
kind: Job
metadata:
  name: mnist
spec:
  # With no completions, pods are replaced until one succeeds, which means that the run has finished.
  parallelism: 4 # may be changed while the job runs; pods beyond --max_hosts wait as spares
  backoffLimit: 6 # spent only by pods that die on their own, such as for lack of memory
  podFailurePolicy:
    rules:
      - action: Ignore # the evicted pod, however it ended
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore # the restart code, after SIGTERM or a cloud's notice
        onExitCodes: {containerName: worker, operator: In, values: [143]}
      - action: FailJob # a bug or bad configuration
        onExitCodes: {containerName: worker, operator: In, values: [1, 2]}
  template:
    metadata:
      labels: {app: mnist} # for network-policy.yaml
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: resilient-mnist # from make image; put the name and digest that you pushed it under
          imagePullPolicy: IfNotPresent
          command:
            - resilient
            - run
            - --pool=$(POOLS)/$(JOB_UID) # A pool serves one run, so each job gets its own.
            - --address=$(POD_IP)
            - --min_hosts=2
            - --max_hosts=4
            - --total_workers=4
            - examples/mnist/train.py
          args: ["--directory=$(DIRECTORY)", --steps=600]
          envFrom:
            - secretRef: {name: mnist-bucket} # the bucket's credentials, if it has any
          env:
            - name: DIRECTORY # an s3:// or gs:// URL; without it the pod doesn't start
              valueFrom:
                secretKeyRef: {name: mnist-bucket, key: DIRECTORY}
            - name: POOLS # another, outside DIRECTORY
              valueFrom:
                secretKeyRef: {name: mnist-bucket, key: POOLS}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          resources:
            requests: {cpu: "2", memory: 4Gi} # for the 2 workers that a pod runs when only 2 are left
