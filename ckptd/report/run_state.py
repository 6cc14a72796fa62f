"""Says whether a run is live, finished, stopped or retired, by the evidence that there is."""

from ckptd.history.selection import CLEAR_GAP_S, main_series, resume_order
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.snapshot import RunSnapshot
from ckptd.planner.run_plan import RunPlan
from ckptd.report.contents import RunState
from ckptd.units import format_duration


def run_state(plan: RunPlan, has_a_job: bool, now: float) -> tuple[RunState, str]:
    """Return the state and its evidence. `has_a_job` says that `exec` is running there on this host."""
    snapshot, job = plan.snapshot, plan.snapshot.job_end
    saves = [save for save in snapshot.checkpoints.values() if not save.is_final]
    last = max((save.written for save in saves), default=0.0)
    started = max((series.job_started_at or 0.0 for series in snapshot.series), default=0.0)
    active = max(last, started)
    if has_a_job:
        return "live", "`ckptd exec` is running its trainer"
    if snapshot.retirement and active <= snapshot.retirement.time:
        return "retired", "`ckptd retire` has exported its weights"
    if saves and all(save.candidate.is_archived for save in saves):
        return "retired", "it holds only weights that ckptd has exported or archived"
    has_ended = bool(job and not started and last <= job.latest_file_time(snapshot.settle))
    if job and has_ended and job.finished:
        return "finished", "its trainer has exited with 0"
    finals = (save for save in snapshot.checkpoints.values() if save.is_final and save.may_be_usable)
    if final := next((save for save in finals if save.written + CLEAR_GAP_S >= active), None):
        return "finished", f"its trainer has written the final model {final.path}"
    step, planned = _progress(snapshot)
    if planned and step >= planned and started <= last:
        return "finished", f"it has saved step {step}, which its trainer records as the last"
    if has_ended:
        return "stopped", "its trainer has failed or was interrupted"
    rates = [rate for name, rate in plan.rates.items() if not _is_final(snapshot, name)]
    if any(now < max(rate.live_until, started + rate.patience) for rate in rates):
        what = "its trainer was started" if started > last else "it has saved"
        return "live", f"{what} {format_duration(max(1, now - active))} ago"
    if planned and step < planned:
        return "stopped", f"its last save is of step {step}, and its trainer was to run until {planned}"
    if started:
        return "stopped", "`ckptd exec` has started its trainer, and has never seen it end"
    return "idle", "it no longer saves, and nothing shows whether it has finished"


def _is_final(snapshot: RunSnapshot, name: str) -> bool:
    return bool((series := snapshot.series_named(name)) and series.is_final)


def _progress(snapshot: RunSnapshot) -> tuple[int, int | None]:
    """Return the step of the latest whole save, and the one at which its trainer means to end."""
    order: list[Checkpoint] = [
        save for series in main_series(snapshot.series) for save in resume_order(series)
    ]
    latest = next((save for save in order if save.description.planned_steps and save.may_be_usable), None)
    return (latest.step or 0, latest.description.planned_steps) if latest else (0, None)
