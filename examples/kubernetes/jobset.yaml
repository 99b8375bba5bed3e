# JobSet makes the headless Service. Keep to one Job: a pod's index starts again in each.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: gpt
spec:
  failurePolicy:
    maxRestarts: 3
    rules:
      - {name: incurable, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
    - name: workers
      replicas: 1
      template:
        spec:
          completions: 2
          parallelism: 2
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {operator: In, values: [2, 78, 126, 127]}
          template:
            metadata:
              labels:
                sidecar.istio.io/inject: "false"
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 45  # more than --shutdown-timeout
              containers:
                - name: train
                  image: ptlaunch:dev
                  args: [--, python, /opt/ptlaunch/examples/train.py]
                  env:
                    - {name: PET_NNODES, value: "2"}
                  resources: {limits: {nvidia.com/gpu: 1}}
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - {name: shm, emptyDir: {medium: Memory}}
