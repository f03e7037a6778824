#!/bin/bash
# sbatch train.sbatch train.py [ARGUMENTS...], with HANG_EXPORTER_FILE_SD_DIR set.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${HANG_EXPORTER_FILE_SD_DIR:?set it to a shared folder that Prometheus reads targets from}"
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit=1 hang-exporter run -- torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" \
  "$@"
