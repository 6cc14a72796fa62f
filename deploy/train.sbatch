#!/bin/bash
# sbatch train.sbatch RUN python train.py ...
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes for the trainer to save. Without "B:" it goes to the step, where ckptd passes it on.
#SBATCH --signal=TERM@300

run=$1
shift

# torchrun would kill its workers 30 s after SIGTERM.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}

# With a task on each of several nodes, all get the same resume point and one of them prunes.
srun ckptd exec "$run" --watch --keep-latest 3 --resume-flag=--resume_from_checkpoint -- "$@"
code=$?

# 143: stopped by SIGTERM in mid-run. 75: an obstacle that may pass.
if [[ $code == 143 || $code == 75 ]] && ((${SLURM_RESTART_COUNT:-0} < 100)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
