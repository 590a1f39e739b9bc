#!/bin/bash
# One rank per Slurm task. Submit it from the environment that has hvdp:
#
#     sbatch examples/slurm.sbatch python train.py --epochs 10
#
# For GPUs add --gpus-per-node=N with N tasks per node; the script picks one by hvd.local_rank().
#SBATCH --job-name=hvdp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00

set -eu
: "${1:?give the command to run after the name of this file}"
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK PYTHONUNBUFFERED=1

# With --mpi=none the nodes talk through Gloo, and find each other through your home folder.
# For MPI, use --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH).
srun --mpi=none --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit --label "$@"
