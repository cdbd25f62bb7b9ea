#!/usr/bin/env bash
# HuBERT Base on 4 nodes of 8 GPUs, in as many jobs as it takes. From the recipe's root, after prepare.sh:
#   sbatch local/pretrain.sbatch
#SBATCH --job-name=earful
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source local/environment.sh
use_environment ""

exp_dir=exp/librispeech/hubert

# Five minutes before the time limit Slurm signals the tasks, which save a checkpoint and exit with 0.
srun --kill-on-bad-exit python hubert/pretrain.py \
  --preset base \
  --manifest-dir data/librispeech/manifests \
  --label-dir data/librispeech/labels \
  --exp-dir "$exp_dir"

if grep -qx stopped "$exp_dir/status"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
