# Four ranks in two pods, for Kubeflow's Training Operator. No cluster has run this file.
#
#     openssl rand -hex 32 | kubectl create secret generic hvdp --from-file=secret=/dev/stdin
#     kubectl apply -f examples/pytorchjob.yaml
#
# The image needs hvdp, PyTorch and your script. The operator gives torchrun its arguments through
# variables. With `nprocPerNode: "1"`, the command may also be plain `python train.py`.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: hvdp
spec:
  nprocPerNode: "2"
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 3
  pytorchReplicaSpecs:
    Master: &pod
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 70  # longer than the ranks' time to save, below
          containers:
            - name: pytorch  # the operator looks for this name
              image: your-image
              command: [torchrun, train.py]
              env:
                - {name: OMP_NUM_THREADS, value: "2"}
                # Only processes that know this can join the job.
                - name: HVDP_SECRET
                  valueFrom:
                    secretKeyRef: {name: hvdp, key: secret}
                # The ranks' time to save after SIGTERM. Without this, torchrun kills them after
                # 30 s, as does one that is too old to have the flag --shutdown-timeout.
                - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "60"}
              resources:
                limits:  # for GPUs, add `nvidia.com/gpu: 2`, one for each process
                  cpu: "4"
                  memory: 8Gi
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:  # a container's own /dev/shm is too small for NCCL and for data loaders
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      <<: *pod
      replicas: 1
