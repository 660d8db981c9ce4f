# Holds the run directory, and outlives the job. The storage class must offer ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mnist-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
