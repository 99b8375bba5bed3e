# Kubeflow Trainer v2. For a torch runtime its SDK runs `torchrun`, which the image's shim sends through ptlaunch.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ptlaunch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 6  # failed pods: every pod fails with the job, so this is three retries of two nodes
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
                    - name: node
                      image: ptlaunch:dev
                      command: [ptlaunch]
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: sft
spec:
  runtimeRef: {name: ptlaunch, kind: TrainingRuntime}
  trainer:
    numNodes: 2
    args: [--, python, /opt/ptlaunch/examples/train.py]
    resourcesPerNode: {limits: {nvidia.com/gpu: 1}}
