#!/bin/bash
# sbatch --nodes=4 train-nodes.sbatch RUN MIRROR torchrun --nproc-per-node=8 train.py ...
# For nodes that each save to a disk of their own. RUN is on that disk, and all nodes can reach MIRROR.
#SBATCH --time=04:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes for the trainer to save. Without "B:" it goes to the step, where ckptd passes it on.
#SBATCH --signal=TERM@300

run=$1 mirror=$2
shift 2

# torchrun reads these in place of its flags.
PET_MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export PET_MASTER_ADDR PET_NNODES=$SLURM_JOB_NUM_NODES
# torchrun kills its workers 30 s after SIGTERM. Only one that has --shutdown-timeout reads this.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
# The last upload must end within those five minutes too, or the job is not requeued.
export CKPTD_DRAIN=${CKPTD_DRAIN:-2m}

# A node whose trainer has ended may still be sending its share, so no task's exit may end another.
srun --kill-on-bad-exit=0 --wait=0 bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' node \
    ckptd exec "$run" --nodes "$SLURM_JOB_NUM_NODES" --mirror "$mirror" \
    --keep-latest 2 --resume-flag=--resume_from_checkpoint -- "$@"
code=$?

# 143: stopped by SIGTERM in mid-run. 75: an obstacle that may pass, such as a node that did not come.
if [[ $code == 143 || $code == 75 ]] && ((${SLURM_RESTART_COUNT:-0} < 100)); then
    # One task of an array has the array's own id, which would requeue all its tasks.
    if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $code
