#!/bin/bash
# One rank per Slurm task. Submit it from the environment that has hvdp:
#
#     sbatch examples/slurm.sbatch python examples/pytorch_elastic.py --commits ~/run7
#
# If the command is a shell script, it must start Python with `exec`, or no signal reaches the rank.
# For GPUs add --gpus-per-node=N with N tasks per node; the script picks one by hvd.local_rank().
#SBATCH --job-name=hvdp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#
# The ranks get SIGTERM two minutes before the time limit. A script that uses commit_to() then
# writes its newest commit and exits with 143, and resumes from that when it is run again.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -eu
: "${1:?give the command to run after the name of this file}"
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK PYTHONUNBUFFERED=1

# This shell gets SIGTERM only when Slurm itself ends the job. It must wait for the ranks, and leave
# it to Slurm to requeue a job that was pre-empted, and not one that was cancelled.
requeue=yes
trap 'requeue=no' TERM

# An srun that gets SIGTERM itself kills the ranks at once. Slurm spares it if the site tracks
# processes by cgroups and has not set SignalChildrenProcesses. A newer srun is safe everywhere.
patience=--ignore-signals=TERM
srun $patience --version &>/dev/null || patience=

# With --mpi=none the nodes talk through Gloo, and find each other through your home folder.
# For MPI, use --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH).
code=0
srun --mpi=none --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit --label $patience "$@" ||
    code=$?

if [[ $code == 143 && $requeue == yes ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
