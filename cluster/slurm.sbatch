#!/bin/bash
# Starts Ray on this job's nodes, and runs a command there. Activate the environment first, as the nodes inherit it:
#
#   sbatch --nodes 2 --gpus-per-node 4 cluster/slurm.sbatch garner run --cities cities.csv --store /scratch/me/store
#
# Options to sbatch override those below. After preemption or a time limit, the same job resumes from the store.
#SBATCH --job-name=garner
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# Since Slurm 22.05, srun does not always inherit this.
export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
exec python -m garner_ray.execution.ray.slurm "$@"
