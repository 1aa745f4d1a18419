#!/bin/bash
# One Engine for each array task, each on its own share of the prompts. From this folder:
#
#   sbatch generate.sbatch MODEL prompts.jsonl results/
#
# Tasks share nothing but the read-only model, and the results do not depend on their number.
#SBATCH --job-name=replique
#SBATCH --array=0-191
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue

set -euo pipefail

exec python "$SLURM_SUBMIT_DIR/generate.py" \
    --shard "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))" \
    --shards "$SLURM_ARRAY_TASK_COUNT" \
    --tp-size "${SLURM_GPUS_ON_NODE:-1}" \
    "$@"
