# Four ranks in two pods, for Kubeflow's Training Operator. No cluster has run this file.
#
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
          terminationGracePeriodSeconds: 60
          containers:
            - name: pytorch  # the operator looks for this name
              image: your-image
              command: [torchrun, train.py]
              env:
                - {name: OMP_NUM_THREADS, value: "2"}
              resources:
                limits:  # for GPUs, add `nvidia.com/gpu: 2`, one for each process
                  cpu: "4"
                  memory: 8Gi
    Worker:
      <<: *pod
      replicas: 1
