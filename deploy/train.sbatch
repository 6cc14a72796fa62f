#!/bin/bash
# sbatch train.sbatch RUN python train.py ...
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes for the trainer to save. Without "B:" it goes to the step, where ckptd passes it on.
#SBATCH --signal=TERM@300

run=$1
shift

# torchrun kills its workers 30 s after SIGTERM. Only one that has --shutdown-timeout reads this.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
# With a mirror, the last upload must end within those five minutes too, or the job is not requeued.
export CKPTD_DRAIN=${CKPTD_DRAIN:-2m}

# With a task on each of several nodes, all get the same resume point and one of them prunes.
srun ckptd exec "$run" --watch --keep-latest 3 --resume-flag=--resume_from_checkpoint -- "$@"
code=$?

# 143: stopped by SIGTERM in mid-run. 75: an obstacle that may pass.
if [[ $code == 143 || $code == 75 ]] && ((${SLURM_RESTART_COUNT:-0} < 100)); then
    # One task of an array has the array's own id, which would requeue all its tasks.
    if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $code
