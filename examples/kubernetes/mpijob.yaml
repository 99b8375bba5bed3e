# mpirun starts one ptlaunch per slot, and each runs one worker with mpirun's ranks. The image needs Open MPI and sshd.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: mj
spec:
  slotsPerWorker: 2  # the GPUs of each worker pod
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        metadata:
          labels:
            sidecar.istio.io/inject: "false"
        spec:
          containers:
            - name: launcher
              image: ptlaunch:dev
              command: [sh, -c]
              args:
                # MPI does not tell a rank where rank 0 is, and sshd drops the image's PATH.
                - >-
                  exec mpirun --allow-run-as-root --bind-to none -x PATH
                  -x MASTER_ADDR=`head -n 1 /etc/mpi/hostfile | cut -d ' ' -f 1`
                  ptlaunch -- python /opt/ptlaunch/examples/train.py
    Worker:
      replicas: 2
      template:
        metadata:
          labels:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 45  # more than --shutdown-timeout
          containers:
            - name: worker
              image: ptlaunch:dev
              command: [/usr/sbin/sshd, -De]
              resources: {limits: {nvidia.com/gpu: 2}}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: shm, emptyDir: {medium: Memory}}
