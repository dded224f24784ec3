#!/bin/bash
# Trains the vocoder on 2 hosts with 4 GPUs each:  sbatch examples/slurm.sbatch DATA OUT
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
# Two minutes before the limit, the ranks get SIGTERM: they stop at one step and save.
#SBATCH --signal=TERM@120
set -euo pipefail

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
# On hosts with several networks, name the fast one:
# export LOCKSTEP_INTERFACE=ib0 NCCL_SOCKET_IFNAME=ib0

# Each rank reads its place from srun. OUT must be a folder that all hosts share.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" build/bin/lockstep-vocoder train \
  --data "$1" --out "$2" --preset paper --opt-level O2 --batch-size 16 --steps 600000 \
  --save-every 2000 --resume
