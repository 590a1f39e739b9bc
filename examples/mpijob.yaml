# Four ranks in two pods, for Kubeflow's MPI Operator. No cluster has run this file.
#
#     kubectl apply -f examples/mpijob.yaml
#
# The image needs hvdp, PyTorch, your script, and OpenSSH's client and server. For MPI in place of
# PyTorch's Gloo, install the extra hvdp[openmpi] and give horovodrun --mpi.
#
# It needs no HVDP_SECRET: horovodrun makes a secret and sends it through ssh, whose keys the
# operator keeps in the Secret hvdp-ssh.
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
          terminationGracePeriodSeconds: 70
          containers:
            - name: launcher
              image: your-image
              # The operator writes the host file. A pod's name may take a while to resolve.
              command: [horovodrun, -np, "4", --hostfile, /etc/mpi/hostfile, --start-timeout, "300"]
              args: [--grace-seconds, "60", python, train.py]
    Worker:
      replicas: 2
      template:
        spec:
          terminationGracePeriodSeconds: 70
          containers:
            - name: worker
              image: your-image
              # The operator mounts the keys in a folder whose mode sshd would refuse.
              command: [sh, -c, "mkdir -p /run/sshd && exec /usr/sbin/sshd -De -o StrictModes=no"]
              # Only sshd gets SIGTERM, and the ranks would die with it. So this hook signals
              # the processes that have the job's variables, and waits until they have saved.
              lifecycle:
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - |
                        cd /proc
                        ranks() { grep -lsz ^HOROVOD_SECRET_KEY= [0-9]*/environ | cut -d/ -f1; }
                        kill $(ranks)
                        while [ -n "$(ranks)" ]; do sleep 1; done
                        sleep 1  # for their exit codes to reach the launcher
              resources:
                limits:  # for GPUs, add `nvidia.com/gpu: 2`, one for each slot
                  cpu: "4"
                  memory: 8Gi
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:  # a container's own /dev/shm is too small for NCCL and for data loaders
            - {name: shm, emptyDir: {medium: Memory}}
