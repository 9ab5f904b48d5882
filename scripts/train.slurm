#!/usr/bin/env bash
# From the checkout: sbatch --nodes 8 scripts/train.slurm --job.config_file llama3_70b.toml
# Ten minutes before the time limit, the run saves and the job is queued again. See docs/reference/launching.md.
#SBATCH --job-name=torchtitan-mini
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# --exclusive gives the job all cores, but only the cluster's default share of the memory.
#SBATCH --mem=0
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# sbatch runs a copy of this file, which cannot find the checkout by its own path.
read -ra launcher <<<"${LAUNCHER:-./run_llama_train.sh}"
# This script runs on the first node, whose name in SLURM need not be one that the others can resolve.
MASTER_ADDR=$(hostname)
export MASTER_ADDR NNODES=$SLURM_JOB_NUM_NODES

# --wait ends the other nodes when one launcher has ended, which a restart under job.max_restarts does not make it do.
# Checkpoints are always on, since a run without them would start afresh for ever.
status=0
srun --wait=120 --cpu-bind=none bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' node \
    "${launcher[@]}" "$@" --checkpoint.enable || status=$?

if ((status == 128 + $(kill -l USR1))); then
    echo "The time limit is near. Queueing job $SLURM_JOB_ID again"
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
