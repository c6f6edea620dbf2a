#!/bin/bash
# One task per GPU. Add your cluster's own options, and give pretrain's arguments after the script:
#   sbatch --nodes=2-4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 \
#       examples/pretrain.sbatch corpus --out run --tokens 20B
#SBATCH --job-name=maskwright
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Since SLURM 22.05, srun does not inherit this.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" maskwright pretrain "$@"
status=$?
failures=maskwright-$SLURM_JOB_ID.failures
case $status in
    0 | 2) ;;                                # finished, or refused
    75) scontrol requeue "$SLURM_JOB_ID" ;;  # stopped by a signal, and saved
    *)                                       # lost a rank, or failed: up to five more tries
        echo "exit $status" >>"$failures"
        (($(wc -l <"$failures") <= 5)) && scontrol requeue "$SLURM_JOB_ID"
        ;;
esac
exit $status
