#!/usr/bin/env bash
#SBATCH --job-name=fuser-dist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=00:15:00
#
# Times a transformer block: data parallel across nodes, tensor parallel inside each.
# From the root of a checkout that all nodes see, with the cluster's MPI module loaded:
#
#   sbatch [--nodes=4] launch/transformer.sbatch [--parallel sp]
#
# SLURM_MPI_TYPE is `pmix` for Open MPI and `pmi2` for MPICH; `srun --mpi=list` shows the choices.
set -euo pipefail
source "$SLURM_SUBMIT_DIR/scripts/environment.sh"
uses_srun=1 prepare

# Each rank must see all GPUs of its node, for NCCL to use the links between them. It needs
# several CPUs for NCCL's threads and the compilers, and not every Slurm passes that number on.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=1 --gpu-bind=none \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-8}" \
    "$python" -m fuser_dist transformer --mesh "${SLURM_JOB_NUM_NODES}x${SLURM_NTASKS_PER_NODE}" "$@"
