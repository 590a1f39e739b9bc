# Four ranks in two pods, for Kubeflow's MPI Operator. No cluster has run this file.
#
#     kubectl apply -f examples/mpijob.yaml
#
# The image needs hvdp, PyTorch, your script, and OpenSSH's client and server. For MPI in place of
# PyTorch's Gloo, install the extra hvdp[openmpi] and give horovodrun --mpi.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvdp
spec:
  slotsPerWorker: 2
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 3
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          # Longer than horovodrun's --grace-seconds, so that the ranks have time to save.
          terminationGracePeriodSeconds: 60
          containers:
            - name: launcher
              image: your-image
              # The operator writes the host file. A pod's name may take a while to resolve.
              command: [horovodrun, -np, "4", --hostfile, /etc/mpi/hostfile, --start-timeout, "300"]
              args: [python, train.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: your-image
              # The operator mounts the keys in a folder whose mode sshd would refuse.
              command: [sh, -c, "mkdir -p /run/sshd && exec /usr/sbin/sshd -De -o StrictModes=no"]
              resources:
                limits:  # for GPUs, add `nvidia.com/gpu: 2`, one for each slot
                  cpu: "4"
                  memory: 8Gi
