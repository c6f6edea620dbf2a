#!/bin/bash
# One task per GPU. Add your cluster's own options, and give pretrain's arguments after the script:
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 examples/pretrain.sbatch corpus --out run --tokens 20B
#SBATCH --job-name=maskwright
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun maskwright pretrain "$@"
status=$?
# 75: a signal stopped the run, and it is saved. The same command resumes it.
if [ $status -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
